"""Run conda-forge's actionlint, with the shellcheck that it calls. Its makers publish no wheel."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler

from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._base.files import digest
from wheelmill._toolchain.settings import load_settings

_SPECS = ("actionlint=1.7.12", "shellcheck=0.11")


async def _install(prefix: Path, channel: str, downloads: Path) -> None:
    records = await rattler.solve(
        [channel],
        _SPECS,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    settings = load_settings(Path(__file__).parents[2])
    cache = Cache(settings.cache, Reporter())
    prefix = cache.entry(
        "toolchains",
        f"actionlint-{digest(_SPECS)}",
        lambda folder: asyncio.run(_install(folder, settings.channel, cache.area("downloads"))),
    )
    command = [f"{prefix}/bin/actionlint", f"-shellcheck={prefix}/bin/shellcheck", *sys.argv[1:]]
    sys.exit(subprocess.call(command))
