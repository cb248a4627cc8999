"""GitHub's expressions, as far as our workflows use them. Anything else is an error."""

import json
import re

_TOKEN = re.compile(r"\s*('[^']*'|[\w.-]+|&&|\|\||[!=]=|[!()\[\]])")
_OPERATORS = {"&&": "and", "||": "or", "!": "not"}
_TEMPLATE = re.compile(r"\$\{\{(.*?)}}", re.DOTALL)


def evaluate(expression, context):
    """`context` maps dotted names, and `cancelled` and `failure`, to values. Others are empty."""
    tokens = _TOKEN.findall(expression)
    assert "".join("".join(tokens).split()) == "".join(expression.split()), expression
    words = []
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        is_name = token[0].isalpha() and following != "("
        words.append(repr(context.get(token, "")) if is_name else _OPERATORS.get(token, token))
    functions = {"fromJSON": json.loads, "cancelled": lambda: False}
    return eval(" ".join(words), functions | {"failure": lambda: context.get("failure", False)})


def expand(template, context):
    def text_of(value):
        return json.dumps(value) if isinstance(value, bool) else str(value)

    return _TEMPLATE.sub(lambda found: text_of(evaluate(found[1], context)), text_of(template))


def holds(condition, context, is_success):
    """With no status function in it, a condition also asks that all went well so far."""
    expression = _TEMPLATE.sub(r"\1", condition or "'yes'")
    has_status = re.search(r"\b(cancelled|failure)\(", expression)
    return bool((has_status or is_success) and evaluate(expression, context))
