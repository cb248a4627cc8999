"""Web addresses that are safe to print and to store."""

import re
from urllib.parse import unquote, urlsplit

from wheelmill._base.errors import InputError

# ssh's addresses name a user, who is no secret. On the web, a token may stand in that place.
_LOGIN = re.compile(r"(https?://|://(?=[^\s/@]*:))[^\s/'\"]+@")
# How conda's channels take a token.
CHANNEL_TOKEN = re.compile(r"(://[^\s/]+)/t/[^\s/]+(?=/)")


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
        raise InputError("bad-address", f"This is not a web address. Write {choices}.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            "login-in-address",
            "This address holds a login or a query, which logs and pages would show. "
            "Remove that part, and keep credentials in the environment.",
        )
    return text


def split_login(address: str) -> tuple[str, str]:
    """The address without its login, and that login, which may be empty."""
    found = re.fullmatch(r"([^/]*//)(.*)@([^@]*)", address, re.DOTALL)
    return (found[1] + found[3], found[2]) if found else (address, "")


def basic_login(login: str) -> tuple[str, str]:
    """The user and the password, from the login as an address spells it."""
    user, _, password = login.partition(":")
    return unquote(user), unquote(password)


def hide_logins(text: str) -> str:
    """In every address that the text holds."""
    if "://" not in text:
        return text
    return CHANNEL_TOKEN.sub(r"\1/t/***", _LOGIN.sub(r"\1***@", text))


def as_folder(address: str) -> str:
    return address if address.endswith("/") else f"{address}/"
