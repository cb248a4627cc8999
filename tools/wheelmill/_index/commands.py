"""The commands that install exactly one wheel, and those that let the installer choose."""

import re
import shlex
from urllib.parse import quote

from wheelmill._index.entry import Entry
from wheelmill._targets.wheel_variants import UV_FLAGS


def install_commands(entry: Entry, site: str, torch_pin: str | None = None) -> dict[str, str]:
    """`site` ends in a slash.

    The index is an extra one, so dependencies resolve as before, and nothing asks to upgrade, so
    a torch that fits is kept. No public index takes a local version, so none can outbid the pin.
    """
    torch = f' "{torch_pin}"' if torch_pin else ""
    if entry.wheel.version.local:
        pin = _quoted(f"{entry.wheel.name}=={entry.wheel.version}") + torch
        index = _quoted(f"{site}{entry.wheel.index_name}/")
        pip = f"pip install {pin} --extra-index-url {index}"
        uv = f"uv pip install {pin} --index {index}"
        if entry.wheel.is_auto:
            return {"uv": f"{uv} {UV_FLAGS}", "pip": pip}
        return {"pip": pip, "uv": uv}
    # Every variant would satisfy a pin of the bare version.
    url = entry.url or f"{site}{entry.folder}/{quote(entry.file)}"
    pin = _quoted(f"{entry.wheel.name} @ {url}") + torch
    return {"pip": f"pip install {pin}", "uv": f"uv pip install {pin}"}


def _quoted(word: str) -> str:
    """Double quotes where they are enough, since Windows knows no others."""
    if re.fullmatch(r"[\w:/.%~-]+", word, re.ASCII):
        return word
    return f'"{word}"' if re.fullmatch(r"[\w:/.%~=+@ -]+", word, re.ASCII) else shlex.quote(word)
