"""The `${{ }}` of GitHub's workflows, as far as a job's matrix and runner settle them."""

import ast
import re
from collections.abc import Callable, Mapping

from wheelmill._init.shell import UNKNOWN, Maybe

_TEMPLATE = re.compile(r"\$\{\{(.{0,2000}?)\}\}", re.DOTALL)
_TOKEN = re.compile(r"'((?:[^']|'')*)'|([A-Za-z_][\w.-]*+)(?!\()|(\d[\d.]*)|&&|\|\||!(?!=)")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " ~"}  # Python's `not` binds less tightly
_LITERALS = {"true": "true", "false": "false", "null": ""}
_TESTS: dict[str, Callable[[str, str], bool]] = {
    "eq": str.__eq__,
    "noteq": str.__ne__,
    "contains": str.__contains__,
    "startswith": str.startswith,
    "endswith": str.endswith,
}

# By lower-case names, such as matrix.python-version. "matrix" stands for the keys that it lacks.
Context = Mapping[str, str]


def filled(text: str, context: Context) -> str:
    return _TEMPLATE.sub(lambda found: _value(found[1], context), text)


def holds(condition: str, context: Context) -> Maybe:
    """Of an `if`, which may leave the braces out."""
    if not condition:
        return True
    return _truth(filled(condition, context) if "${{" in condition else _value(condition, context))


def _truth(value: str) -> Maybe:
    return None if UNKNOWN in value else value.lower() not in ("", "false", "0")


def _value(expression: str, context: Context) -> str:
    """Python's parser reads it, once each name has given way to its value."""

    def in_python(found: re.Match[str]) -> str:
        text, name, number = found.groups()
        if name:
            unset = context.get("matrix", "") if name.startswith("matrix.") else UNKNOWN
            return repr(_LITERALS.get(name, context.get(name.lower(), unset)))
        return _OPERATORS.get(found[0]) or repr(number or text.replace("''", "'"))

    try:
        source = _TOKEN.sub(in_python, " ".join(expression.split())).strip()
        return _of_node(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return UNKNOWN


def _of_node(node: ast.expr) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.UnaryOp(ast.Invert(), operand):
            truth = _truth(_of_node(operand))
            return UNKNOWN if truth is None else str(not truth).lower()
        case ast.BoolOp(operator, operands):
            values, ends_at = list(map(_of_node, operands)), isinstance(operator, ast.Or)
            last = next((value for value in values if _truth(value) is ends_at), None)
            is_unsure = None in map(_truth, values[: values.index(last)] if last else values)
            if last is None or (is_unsure and ends_at and last != "true"):
                return UNKNOWN if is_unsure else values[-1]
            return last
        case ast.Compare(left, [operator], [right]):
            return _test(type(operator).__name__, _of_node(left), _of_node(right))
        case ast.Call(ast.Name(name), [left, right]):
            return _test(name, _of_node(left), _of_node(right))
        case ast.Call(ast.Name("always" | "success"), []):
            return "true"
    return UNKNOWN


def _test(name: str, left: str, right: str) -> str:
    if name.lower() not in _TESTS or UNKNOWN in left + right:
        return UNKNOWN
    return str(_TESTS[name.lower()](left.lower(), right.lower())).lower()
