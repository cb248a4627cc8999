"""Solve and install conda packages with py-rattler."""

import asyncio
import base64
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import rattler
import rattler.exceptions
from rattler import networking

from wheelmill._base.addresses import CHANNEL_TOKEN, as_folder, basic_login, is_address, split_login
from wheelmill._base.environment import redacted
from wheelmill._base.errors import InputError, StepError
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.needs import Need

_Value = TypeVar("_Value")

# Solve for the oldest supported host, not for this one, so that the lock serves them all.
_HOSTS = {
    "linux": {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"},
    "osx": {"__osx": "11.0", "__unix": "0"},
    "win": {"__win": "10"},
}


def _opened(channel: str) -> tuple[str, rattler.Client | None]:
    """The channel with no login or token, and a client that adds those to each request.

    rattler writes a channel's address into its errors, its cache and every prefix.
    """
    if not is_address(channel):
        return channel, None
    address, login = split_login(channel)
    plain = CHANNEL_TOKEN.sub(r"\1", as_folder(address))
    if not login and plain == as_folder(address):
        return channel, None

    def headers(host: str, _path: str) -> dict[str, str] | None:
        if not login or host != urlsplit(address).hostname:
            return None
        encoded = base64.b64encode(":".join(basic_login(login)).encode()).decode()
        return {"Authorization": f"Basic {encoded}"}

    with_token = networking.MirrorMiddleware({plain: [as_folder(address)]})
    steps = (networking.RetryMiddleware(), with_token, networking.AddHeadersMiddleware(headers))
    return plain, rattler.Client(list(steps))


def virtual_packages(subdir: str) -> list[rattler.GenericVirtualPackage]:
    return [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in _HOSTS[subdir.partition("-")[0]].items()
    ]


def solve(
    need: Need, channel: str, downloads: Path, constraints: Sequence[str] = ()
) -> tuple[Pin, ...]:
    channel, client = _opened(channel)
    try:
        records = _wait_for(
            rattler.solve(
                [channel],
                need.specs,
                gateway=rattler.Gateway(cache_dir=downloads / "index", client=client),
                platforms=[rattler.Subdir(need.platform), rattler.Subdir("noarch")],
                virtual_packages=virtual_packages(need.platform),
                constraints=constraints,
            )
        )
    except (rattler.exceptions.SolverError, rattler.exceptions.InvalidMatchSpecError) as error:
        raise InputError(
            "no-toolchain",
            f"{channel} has no packages for {need.key}:\n{error}\n"
            "Check the CUDA version, glibc floor and toolchain packages that the matrix asks for.",
        ) from None
    except Exception as error:  # rattler's errors share no base class
        message = f"Cannot read {channel}'s index: {error}\nCheck the network, then run again."
        raise StepError(redacted(message)) from None
    return tuple(sorted(map(_pin, records), key=lambda pin: pin.name))


def _pin(record: rattler.RepoDataRecord) -> Pin:
    if not record.sha256:
        raise StepError(f"The channel gives no SHA-256 for {record.file_name}. Use another mirror.")
    return Pin(
        name=record.name.source,
        version=str(record.version),
        sha256=record.sha256.hex(),
        build=str(record.build),
        subdir=record.subdir,
        archive="" if record.file_name.endswith(".conda") else "tar.bz2",
    )


def install(pins: Sequence[Pin], prefix: Path, subdir: str, channel: str, downloads: Path) -> None:
    channel, client = _opened(channel)
    base_url = str(rattler.Channel(channel).base_url).rstrip("/")
    try:
        _wait_for(
            rattler.install(
                [_record(pin, base_url) for pin in pins],
                prefix,
                cache_dir=downloads / "packages",
                platform=rattler.Subdir(subdir),
                execute_link_scripts=False,
                show_progress=False,
                client=client,
            )
        )
    except Exception as error:  # rattler's errors share no base class
        if "hash mismatch" in str(error).lower():
            advice = (
                "A download does not match its hash in the lock, so nothing was installed. "
                "If you trust the new file, run `wheelmill lock --upgrade`."
            )
        else:
            advice = "Check the network and the free disk space, then run again."
        raise StepError(redacted(f"Cannot install {prefix.name}: {error}\n{advice}")) from None


def _record(pin: Pin, base_url: str) -> rattler.RepoDataRecord:
    file_name = f"{pin.name}-{pin.version}-{pin.build}.{pin.archive or 'conda'}"
    package = rattler.PackageRecord(
        pin.name,
        pin.version,
        rattler.BuildString(pin.build),
        0,
        pin.subdir,
        sha256=bytes.fromhex(pin.sha256),
    )
    url = f"{base_url}/{pin.subdir}/{file_name}"
    return rattler.RepoDataRecord(package, file_name, url, f"{base_url}/")


def _wait_for(job: Coroutine[Any, Any, _Value]) -> _Value:
    """A notebook has a loop running in this thread, and any other caller's must stay set."""
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(job)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
