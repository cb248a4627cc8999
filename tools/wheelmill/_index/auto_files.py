"""Make the files of the index `auto`. Only what lies in .dist-info differs from their sources."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wheelmill._base.errors import WheelmillError
from wheelmill._base.files import atomic_path
from wheelmill._base.reporter import Reporter
from wheelmill._index.auto_plan import Copy, plan_copies
from wheelmill._index.catalog import Catalog, merged, read_catalog
from wheelmill._index.entry import SOURCE_FILE, Entry
from wheelmill._targets.wheel_variants import VARIANT_FILE, write_variants
from wheelmill._wheel.dist import DistFile, read_metadata
from wheelmill._wheel.pack import read_info_file, repack, with_version


def make_auto_files(
    catalog: Catalog, wheels: Sequence[DistFile], folder: Path, reporter: Reporter
) -> list[DistFile]:
    """Write into `folder` the copies of `wheels` that `catalog`, which lists them, still lacks."""
    sources = {wheel.name: wheel for wheel in wheels}
    copies = plan_copies(catalog, sources, reporter)
    if copies:
        with reporter.step("Making the wheels of auto/"):
            for copy in copies:
                _write_copy(copy, sources[copy.source.file], folder / copy.file)
    return [DistFile.read(folder / copy.file) for copy in copies]


def auto_files_of_release(
    wheels: Sequence[DistFile], site: Path, folder: Path, reporter: Reporter
) -> list[DistFile]:
    """For a release, which must know its files before it asks any server."""
    catalog = Catalog(wheels=()).adding(map(Entry.of, wheels))
    with suppress(WheelmillError):  # the release's own checks report a site that is at fault
        catalog = merged(read_catalog(site), catalog)
    return make_auto_files(catalog, wheels, folder, reporter)


def _write_copy(copy: Copy, source: DistFile, output: Path) -> None:
    wheel_file = read_info_file(source.path, "WHEEL") or b""
    wheel_file = re.sub(rb"(?mi)^Build:.*\n?", b"", wheel_file).rstrip() + b"\n"
    files = {
        "METADATA": with_version(read_metadata(source.path), str(copy.version)),
        "WHEEL": wheel_file + (f"Build: {copy.build}\n".encode() if copy.build else b""),
        SOURCE_FILE: f"{source.name}\n".encode(),
    }
    if copy.variant:
        files[VARIANT_FILE] = write_variants(dict([copy.variant])).encode()
    with atomic_path(output) as partial:
        repack(source.path, partial, copy.stem, files)
        source.require_unchanged()
