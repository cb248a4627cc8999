"""Pack files into a wheel that is sound unless a test says otherwise."""

import base64
import hashlib
import json
import zipfile
from pathlib import Path

import pytest

from wheelmill._cli import main

LINUX = "py3-none-manylinux_2_28_x86_64"
LIBRARY = "demo/libdemo.so"


def make_wheel(
    folder,
    files,
    *,
    name="demo",
    module="demo",
    version="1.0",
    tag=LINUX,
    requires=(),
    python=">=3.10",
    record=None,
    edit=None,
    executable=(),
):
    """`files` maps members to text, bytes or paths. `edit` changes them after RECORD is written."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += f"Requires-Python: {python}\n"
    path = folder / f"{name}-{version}-{tag}.whl"
    members = {
        f"{module}/__init__.py": "",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        **({f"{info}/wheelmill.json": record.to_json()} if record else {}),
        **files,
    }
    members = {name: _as_bytes(content) for name, content in members.items()}
    rows = [f"{name},{record_hash(data)},{len(data)}\n" for name, data in members.items()]
    members[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    if edit:
        edit(members)
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
            archive.getinfo(name).external_attr = (
                0o100755 if name in executable else 0o100644
            ) << 16
    return path


def record_hash(data, algorithm="sha256"):
    digest = base64.urlsafe_b64encode(hashlib.new(algorithm, data).digest())
    return f"{algorithm}={digest.rstrip(b'=').decode()}"


def _as_bytes(content):
    if isinstance(content, Path):
        return content.read_bytes()
    return content.encode() if isinstance(content, str) else content


@pytest.fixture
def wheel(tmp_path):
    """Make a wheel of one library or of a mapping of files, each in a folder of its own."""

    def make(content=None, **options):
        files = content if isinstance(content, dict) else {LIBRARY: content} if content else {}
        return make_wheel(tmp_path / f"wheel{len(list(tmp_path.iterdir()))}", files, **options)

    return make


@pytest.fixture
def cli(capsys):
    """Run wheelmill. Gives the exit code, and the parsed JSON or else all the text."""

    def run(*words):
        capsys.readouterr()
        code = main(list(map(str, words)))
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in words else out + err

    return run
