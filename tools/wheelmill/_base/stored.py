"""Files that users keep. Each has a schema number, and is read whole or refused."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from wheelmill._base.errors import InputError

_Value = TypeVar("_Value")
_DAMAGE = (InputError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class DamagedError(InputError):
    """Unlike a file from a newer wheelmill, such a file may be replaced."""


@dataclass(frozen=True)
class StoredFormat:
    schema: int
    remedy: str  # what to do about a damaged file
    decode: Callable[[bytes], Any] = json.loads

    def read(self, where: object, content: bytes, build: Callable[[Any], _Value]) -> _Value:
        try:
            fields = self.decode(content)
            if fields["schema"] <= self.schema:
                return build(fields)
        except _DAMAGE as error:
            raise DamagedError(
                "damaged-file", f"{where} is damaged ({_cause(error)}). {self.remedy}"
            ) from None
        raise InputError("newer-format", f"{where} is from a newer wheelmill. Upgrade wheelmill.")

    def to_json(self, fields: Mapping[str, object], indent: int = 2) -> str:
        return json.dumps({"schema": self.schema, **fields}, indent=indent) + "\n"


def _cause(error: Exception) -> str:
    # pydantic's error, which is not imported because `verify` must start fast.
    if hasattr(error, "errors"):
        first = error.errors()[0]
        place = ".".join(map(ascii, first["loc"])).replace("'", "")
        return f"{place}: {first['msg']}"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)
