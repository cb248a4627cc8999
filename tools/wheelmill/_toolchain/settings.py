"""Local settings: the environment first, then a .env file beside the matrix."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dotenv import dotenv_values
from platformdirs import user_cache_path

from wheelmill._base.errors import InputError, suggest
from wheelmill._targets.gpus import Target
from wheelmill._targets.spelling import parse_targets

_NAMES = (
    "WHEELMILL_GPUS",
    "WHEELMILL_CACHE_DIR",
    "WHEELMILL_CHANNEL",
    "WHEELMILL_JOBS",
    "WHEELMILL_SCCACHE",
)
_SWITCH = {"1": True, "on": True, "true": True, "0": False, "off": False, "false": False}
# What sccache reads to find its store: a folder, Redis, S3 or GitHub's cache.
_SCCACHE_PREFIXES = ("SCCACHE_", "AWS_", "ACTIONS_")


@dataclass(frozen=True)
class Settings:
    cache: Path
    channel: str
    targets: tuple[Target, ...] | None
    jobs: int | None
    use_sccache: bool
    sccache_env: Mapping[str, str]


def load_settings(root: Path) -> Settings:
    from_file = _read_dotenv(root / ".env")
    values = {name: text for name, text in (from_file | dict(os.environ)).items() if text.strip()}

    def bad(name: str, advice: str) -> InputError:
        origin = "the environment" if name in os.environ else root / ".env"
        return InputError(f"{name}={values[name]} (from {origin}): {advice}")

    def path(name: str) -> Path:
        base = Path.cwd() if name in os.environ else root
        return (base / Path(values[name]).expanduser()).resolve()

    try:
        gpus = parse_targets(values["WHEELMILL_GPUS"]) if "WHEELMILL_GPUS" in values else None
    except InputError as error:
        raise bad("WHEELMILL_GPUS", str(error)) from None
    jobs = values.get("WHEELMILL_JOBS", "").strip()
    if jobs and not (jobs.isdecimal() and int(jobs)):
        raise bad("WHEELMILL_JOBS", "Give a whole number from 1 up, or leave it empty.")
    use_sccache = _SWITCH.get(values.get("WHEELMILL_SCCACHE", "on").strip().lower())
    if use_sccache is None:
        raise bad("WHEELMILL_SCCACHE", "Write on or off.")
    sccache_env = {
        name: text for name, text in values.items() if name.startswith(_SCCACHE_PREFIXES)
    }
    if "SCCACHE_DIR" in values:
        sccache_env["SCCACHE_DIR"] = str(path("SCCACHE_DIR"))
    has_cache = "WHEELMILL_CACHE_DIR" in values
    cache = path("WHEELMILL_CACHE_DIR") if has_cache else user_cache_path("wheelmill").resolve()
    channel = values.get("WHEELMILL_CHANNEL", "conda-forge")
    return Settings(cache, channel, gpus, int(jobs) if jobs else None, use_sccache, sccache_env)


def _read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    try:
        values = dotenv_values(path, encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    for name in values:
        if name.startswith("WHEELMILL_") and name not in _NAMES:
            raise InputError(f"{path}: unknown setting {name}. {suggest(name, _NAMES)}")
    return {name: text or "" for name, text in values.items()}
