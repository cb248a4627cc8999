"""Text as the pages of the manual have it."""

import textwrap


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def bullet(text: str) -> str:
    return textwrap.fill(
        text, 104, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )
