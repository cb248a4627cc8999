"""Read a published wheel that no catalog describes."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from wheelmill._base.files import sha256_file
from wheelmill._index.entry import Entry
from wheelmill._wheel.read import read_facts


def read_remote_wheel(name: str, download: Callable[[Path], None]) -> Entry:
    with tempfile.TemporaryDirectory() as folder:
        wheel = Path(folder, Path(name).name)
        download(wheel)
        return Entry.of(wheel, sha256_file(wheel), read_facts(wheel))
