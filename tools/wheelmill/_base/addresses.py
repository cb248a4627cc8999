"""Web addresses that are safe to print and to store."""

import re
from urllib.parse import urlsplit

from wheelmill._base.errors import InputError


def is_address(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def check_address(text: str, alternatives: tuple[str, ...] = ()) -> str:
    """No message repeats the text, which may hold a password."""
    try:
        parts = urlsplit(text)
        is_sound = is_address(text) and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not re.fullmatch(r"[!-~]+", text):
        choices = ", or ".join([*alternatives, "one that starts with https://"])
        raise InputError(f"This is not a web address. Write {choices}.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            "This address holds a login or a query, which logs and pages would show. "
            "Remove that part, and keep credentials in the environment."
        )
    return text


def split_login(address: str) -> tuple[str, str]:
    """The address without its login, and that login, which may be empty."""
    found = re.fullmatch(r"([^/]*//)(.*)@([^@]*)", address, re.DOTALL)
    return (found[1] + found[3], found[2]) if found else (address, "")


def as_folder(address: str) -> str:
    return address if address.endswith("/") else f"{address}/"
