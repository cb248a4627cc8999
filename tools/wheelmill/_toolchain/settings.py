"""Local settings: the environment first, then a .env file beside the matrix."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from platformdirs import user_cache_path
from pydantic import Field, PositiveInt, ValidationError, model_validator
from pydantic_settings import BaseSettings, DotEnvSettingsSource, SettingsConfigDict

from wheelmill._base.addresses import check_address, is_address, split_login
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
        raise InputError("Only an address that starts with https:// or http:// takes a login.")
    return text


_Channel = Annotated[str, from_text(_check_channel)]
_TorchIndex = Annotated[str, from_text(_check_torch_index)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        frozen=True, extra="ignore", enable_decoding=False, env_file_encoding="utf-8-sig"
    )

    cache: Path = Field(user_cache_path("wheelmill"), alias="WHEELMILL_CACHE_DIR")
    channel: _Channel = Field("conda-forge", alias="WHEELMILL_CHANNEL", repr=False)
    torch_index: _TorchIndex | None = Field(None, alias="WHEELMILL_TORCH_INDEX", repr=False)
    targets: TargetList | None = Field(None, alias="WHEELMILL_GPUS")
    jobs: PositiveInt | None = Field(None, alias="WHEELMILL_JOBS")
    use_sccache: bool = Field(True, alias="WHEELMILL_SCCACHE")
    sccache_env: Mapping[str, str] = Field(
        default_factory=dict, alias="=", repr=False
    )  # no variable's name

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, values: dict[str, str]) -> dict[str, str]:
        """Only now, so that a blank variable takes back what the file sets."""
        return {name: text.strip() for name, text in values.items() if text.strip()}


def load_settings(root: Path) -> Settings:
    file = root / ".env"
    environment = {name.upper(): text for name, text in inherited_env().items()}
    values = _read_dotenv(file) | environment

    def bad(name: str, advice: str) -> InputError:
        origin = "the environment" if name in environment else file
        # An address that is wrong may hold a password anywhere.
        setting = name if name in _ADDRESSES else f"{name}={values.get(name)}"
        return InputError(f"{setting} (from {origin}): {advice}")

    def resolved(name: str, path: Path) -> Path:
        try:
            return ((Path.cwd() if name in environment else root) / path.expanduser()).resolve()
        except RuntimeError as error:
            raise bad(name, f"{error} Write the folder's full path, or start it with ~/.") from None

    try:
        settings = Settings(_env_file=file)  # type: ignore[call-arg]
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise bad(name, _ADVICE.get(name, error.errors()[0]["msg"])) from None
    store = {n: text for n, text in values.items() if re.fullmatch(FOR_SCCACHE, n) and text.strip()}
    if "SCCACHE_DIR" in store:
        store["SCCACHE_DIR"] = str(resolved("SCCACHE_DIR", Path(store["SCCACHE_DIR"])))
    cache = resolved("WHEELMILL_CACHE_DIR", settings.cache)
    return settings.model_copy(update={"cache": cache, "sccache_env": store})


def _read_dotenv(file: Path) -> dict[str, str]:
    try:
        found = DotEnvSettingsSource(Settings, env_file=file).env_vars
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    values = {name.upper(): text or "" for name, text in found.items()}
    known = [str(field.alias) for field in Settings.model_fields.values() if field.alias != "="]
    for name in values:
        if name.startswith("WHEELMILL_") and name not in known:
            raise InputError(f"{file}: unknown setting {name}. {suggest(name, known)}")
    return values
