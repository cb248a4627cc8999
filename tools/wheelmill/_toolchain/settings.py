"""Local settings: the environment first, then a .env file. And the cache that they name."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Annotated

from dotenv import dotenv_values
from dotenv.parser import parse_stream
from platformdirs import user_cache_path
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from wheelmill._base.addresses import check_address, is_address, split_login
from wheelmill._base.cache import AREAS, Cache
from wheelmill._base.calls import Reporter, Result, Words, as_words, public
from wheelmill._base.environment import FOR_SCCACHE, inherited_env
from wheelmill._base.errors import InputError, suggest
from wheelmill._project.fields import TargetList, from_text
from wheelmill._targets.hosting import check_template

_ADDRESSES = ("WHEELMILL_CHANNEL", "WHEELMILL_TORCH_INDEX")
_ADVICE = {
    "WHEELMILL_JOBS": "Give a whole number from 1 up, or leave it empty.",
    "WHEELMILL_SCCACHE": "Write on or off.",
}


def _check_torch_index(text: str) -> str:
    check_template(split_login(text)[0])
    return text


def _check_channel(text: str) -> str:
    if is_address(text):
        check_address(split_login(text)[0])
    elif re.match(r"(\w+://)?[^/]+@", text):
        message = "Only an address that starts with https:// or http:// takes a login."
        raise InputError("login-in-address", message)
    return text


_Channel = Annotated[str, from_text(_check_channel)]
_TorchIndex = Annotated[str, from_text(_check_torch_index)]


class Settings(BaseModel, frozen=True):
    cache: Path = Field(
        default_factory=lambda: user_cache_path("wheelmill"), alias="WHEELMILL_CACHE_DIR"
    )
    channel: _Channel = Field("conda-forge", alias="WHEELMILL_CHANNEL", repr=False)
    torch_index: _TorchIndex | None = Field(None, alias="WHEELMILL_TORCH_INDEX", repr=False)
    targets: TargetList | None = Field(None, alias="WHEELMILL_GPUS")
    jobs: PositiveInt | None = Field(None, alias="WHEELMILL_JOBS")
    use_sccache: bool = Field(True, alias="WHEELMILL_SCCACHE")
    sccache_env: Mapping[str, str] = Field({}, repr=False)


def load_settings(root: Path) -> Settings:
    file = root / ".env"
    environment = {name.upper(): text for name, text in inherited_env().items()}
    # Blanks go only now, so that a blank variable takes back what the file sets.
    given = _read_dotenv(file) | environment
    values = {name: text.strip() for name, text in given.items() if text.strip()}

    def bad(name: str, advice: str) -> InputError:
        origin = "the environment" if name in environment else file
        # An address that is wrong may hold a password anywhere.
        setting = name if name in _ADDRESSES else f"{name}={values.get(name)}"
        return InputError("bad-setting", f"{setting} (from {origin}): {advice}")

    def resolved(name: str, path: Path) -> Path:
        try:
            return ((Path.cwd() if name in environment else root) / path.expanduser()).resolve()
        except RuntimeError as error:
            raise bad(name, f"{error} Write the folder's full path, or start it with ~/.") from None

    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise bad(name, _ADVICE.get(name, error.errors()[0]["msg"])) from None
    store = {n: text for n, text in values.items() if re.fullmatch(FOR_SCCACHE, n)}
    if "SCCACHE_DIR" in store:
        store["SCCACHE_DIR"] = str(resolved("SCCACHE_DIR", Path(store["SCCACHE_DIR"])))
    cache = resolved("WHEELMILL_CACHE_DIR", settings.cache)
    return settings.model_copy(update={"cache": cache, "sccache_env": store})


def _read_dotenv(file: Path) -> dict[str, str]:
    try:
        text = file.read_text(encoding="utf-8-sig") if file.is_file() else ""
    except UnicodeDecodeError:
        raise InputError("bad-syntax", f"{file} is not UTF-8. Save it as UTF-8.") from None
    lines = list(parse_stream(StringIO(text)))
    for line in (line for line in lines if line.error):  # others may be for another program
        if ours := re.search(f"(?i)WHEELMILL_|{FOR_SCCACHE}", line.original.string):
            number = line.original.line + ours.string[: ours.start()].count("\n")
            message = f"{file}:{number} is not NAME=VALUE. Check its = and its quotes."
            raise InputError("bad-syntax", message)
    text = "".join(line.original.string for line in lines if not line.error)
    values = {k.upper(): v or "" for k, v in dotenv_values(stream=StringIO(text)).items()}
    known = [field.alias for field in Settings.model_fields.values() if field.alias]
    for name in values:
        if name.startswith("WHEELMILL_") and name not in known:
            message = f"{file}: unknown setting {name}. {suggest(name, known)}"
            raise InputError("unknown-key", message)
    return values


@dataclass(frozen=True)
class CacheUse(Result):
    path: Path
    areas: Mapping[str, int]  # the bytes in each
    holds: Mapping[str, str]  # what each is for
    total: int  # of the whole cache
    freed: int


@public
def cache(areas: Words = (), *, prune: bool = False, older_than: float = 0) -> CacheUse:
    """Measure the cache. With `prune`, first delete what has been unused for `older_than` days."""
    for area in (names := list(AREAS) if areas in ((), []) else as_words(areas) or [""]):
        if area not in AREAS:
            message = f"The cache has no area '{area}'. {suggest(area, AREAS)}"
            raise InputError("unknown-name", message)
    store = Cache(load_settings(Path.cwd()).cache, Reporter())
    before = sizes = store.sizes()
    if prune:
        store.prune(names, unused_since=time.time() - older_than * 86400)
        sizes = store.sizes()
    total, holds = sum(sizes.values()), {area: AREAS[area] for area in names}
    chosen = {area: sizes[area] for area in names}
    return CacheUse(store.root, chosen, holds, total, sum(before.values()) - total)
