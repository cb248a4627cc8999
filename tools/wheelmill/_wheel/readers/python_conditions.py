"""Conditions whose outcome is known on every import of a wheel."""

import ast
from collections.abc import Iterable, Iterator

# By the format of the wheel's libraries.
_ON_SYSTEM = {
    "elf": {"sys.platform": "linux", "os.name": "posix", "platform.system()": "Linux"},
    "pe": {"sys.platform": "win32", "os.name": "nt", "platform.system()": "Windows"},
}


def decided(body: Iterable[ast.stmt], library_format: str | None) -> Iterator[ast.stmt]:
    """The statements, with each `if` whose outcome is known replaced by the branch that runs."""
    for node in body:
        outcome = _holds(node.test, library_format) if isinstance(node, ast.If) else None
        if isinstance(node, ast.If) and outcome is not None:
            yield from decided(node.body if outcome else node.orelse, library_format)
        else:
            yield node


def _holds(test: ast.expr, library_format: str | None) -> bool | None:
    match test:
        case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return False
        case ast.Name(id="__package__"):
            return True
        case ast.UnaryOp(ast.Not(), operand):
            return None if (outcome := _holds(operand, library_format)) is None else not outcome
        case ast.BoolOp(operator, values):
            outcomes = {_holds(value, library_format) for value in values}
            deciding = isinstance(operator, ast.Or)
            if deciding in outcomes:
                return deciding
            return None if None in outcomes else not deciding
        case ast.Compare(ast.Name(id="__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return False
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as comparison], [ast.Constant(str(text))]):
            if known := _text_of(left, library_format):
                return (known == text) == isinstance(comparison, ast.Eq)
        case ast.Call(ast.Attribute(owner, "startswith"), [ast.Constant(str(text))]):
            if known := _text_of(owner, library_format):
                return known.startswith(text)
    return None


def _text_of(node: ast.expr, library_format: str | None) -> str | None:
    if isinstance(node, ast.Name):
        return None
    return _ON_SYSTEM.get(library_format or "", {}).get(ast.unparse(node))
