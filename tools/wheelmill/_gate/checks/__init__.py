"""The checks, each a function of the Facts and the Promise. The manual explains them."""
