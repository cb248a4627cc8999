"""Sizes as people type them."""

import re

from wheelmill._base.errors import InputError

_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?b)", text.strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"'{text}' is not a size. Write one with its unit, like 25 MB or 2 GiB.")
    return round(float(match[1]) * _UNITS[match[2]])
