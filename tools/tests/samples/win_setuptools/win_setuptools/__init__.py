from ._C import answer as answer
