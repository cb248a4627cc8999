"""Each command, run by wheelmill.exe on a clone of Git for Windows, and held to Linux's."""

import json
import re
import tarfile
import zipfile
from functools import cache
from types import SimpleNamespace

import pytest

from helpers.channels import copy_solution
from helpers.projects import (
    FOR_LINUX,
    FOR_WINDOWS,
    clone,
    commit_files,
    git,
    wheelmill,
    wheelmill_json,
)
from helpers.wheelcraft import make_wheel
from wheelmill._index.front_page import PROBE
from wheelmill._targets.platform import LINUX_X86_64, WINDOWS
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._wheel.read import read_facts
from wine import PYTHON, install_for_windows, windows_path

NAME = "日本 é"  # outside the code page, and with a space
WHEEL, SDIST = "dist/demo-1.0-py3-none-any.whl", "dist/demo-1.0.tar.gz"
BACKENDS = {"setuptools": "setuptools.build_meta", "hatchling": "hatchling.build"}
PYPROJECT = """
[build-system]
requires = ["{}"]
build-backend = "{}"
[project]
name = "demo"
version = "1.0"
description = "A demo"
readme = "README.md"
requires-python = ">=3.10"
scripts = {{demo = "demo:main"}}
[tool.setuptools]
packages = ["demo"]
[tool.wheelmill]
pure = true
"""
MATRIX = f"""
packages: [{{path: ., python: "{PYTHON}"}}]
cuda: 12.8
gpus: 9.0
default: {{cuda: 12.8}}
tests: [{{python: "{PYTHON}"}}]
release: {{index: site}}
"""
FILES = {
    "matrix.yaml": MATRIX.encode(),
    ".gitignore": b"/dist/\n/site/\n",
    "MANIFEST.in": b"graft demo\ninclude run.sh\n",
    "README.md": f"# {NAME}\n\nWords.\n".encode(),
    "run.sh": b"true\n",
    "demo/__init__.py": b"def main():\n    pass\n",
    "demo/Zebra.py": b"\n",
    "demo/crlf.txt": b"a\r\nb\r\n",
    "demo/make.cmd": b"echo\n",
    "demo/make.sh": b"echo\n",
}


@pytest.fixture(scope="module")
def windows(wine, toolbox, tmp_path_factory):
    """Runs wheelmill.exe. The channel is a copy, since rattler's TLS fails under wine."""
    home, source = tmp_path_factory.mktemp("windows"), toolbox.settings.channel
    for platform in (LINUX_X86_64, WINDOWS):
        need = needs.python(PYTHON, platform)
        copy_solution(home / "channel", source, need.platform, need.specs, platform == WINDOWS)
    env = {
        "WHEELMILL_CHANNEL": f"file:///Z:{home}/channel",
        "WHEELMILL_CACHE_DIR": windows_path(home / f"cache {NAME}"),
    }

    def run(folder, *words, expect=0, **more):
        done = wine.run("wheelmill", *words, cwd=folder, env=env | more)
        assert (done.returncode, "Traceback" in done.stdout) == (expect, False), done.stdout
        if "--json" in words:
            return json.loads(done.stdout[re.search(r"(?m)^\{", done.stdout).start() :])
        return done.stdout

    run.cache = home / f"cache {NAME}"
    return run


@pytest.fixture(scope="module")
def built_by(windows, tmp_path_factory):
    return cache(
        lambda backend: build_both(backend, windows, tmp_path_factory.mktemp("built") / NAME)
    )


@pytest.fixture
def built(built_by):
    return built_by("setuptools")


def build_both(backend, windows, folder):
    """Two clones of a tagged project that was locked on Windows, each built on its own system."""
    files = FILES | {"pyproject.toml": PYPROJECT.format(backend, BACKENDS[backend]).encode()}
    links = {"demo/linked.txt": "../README.md"}
    options = {"links": links, "executable": ["run.sh", "demo/make.sh"]}
    commit_files(folder / "first", files, **options)
    windows(first := clone(folder / "first", folder / "locking", FOR_WINDOWS), "lock")
    commit_files(
        folder / "origin", files | {LOCK_FILE: (first / LOCK_FILE).read_bytes()}, **options
    )
    git(folder / "origin", "tag", "v1.0")
    linux = clone(folder / "origin", folder / "linux", FOR_LINUX)
    converted = clone(folder / "origin", folder / "windows", FOR_WINDOWS)
    wheelmill(linux, "build", "--pypi")
    windows(converted, "build", "--pypi")
    return SimpleNamespace(linux=linux, windows=converted, origin=folder / "origin")


def members(path):
    if path.suffix == ".whl":
        with zipfile.ZipFile(path) as wheel:
            return {m.filename: (m.external_attr >> 16, wheel.read(m)) for m in wheel.infolist()}
    with tarfile.open(path) as sdist:
        return {m.name: (m.mode, sdist.extractfile(m).read()) for m in sdist}


@pytest.mark.parametrize("file", [WHEEL, SDIST])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_pure_build_gives_what_linux_gives(built_by, backend, file):
    built = built_by(backend)
    assert (built.windows / "demo/__init__.py").read_bytes().count(b"\r\n") == 2
    made, expected = members(built.windows / file), members(built.linux / file)
    assert made == expected
    assert (built.windows / file).read_bytes() == (built.linux / file).read_bytes()
    assert [text for name, (_, text) in made.items() if "crlf" in name] == [b"a\r\nb\r\n"]


def test_a_second_build_takes_an_uncommitted_edit(built, windows, tmp_path):
    folder = clone(built.origin, tmp_path / "edited", FOR_WINDOWS)
    (folder / "demo/__init__.py").write_bytes(b"edited = 1\r\n")
    windows(folder, "build")
    assert members(folder / WHEEL)["demo/__init__.py"][1] == b"edited = 1\n"
    assert read_facts(folder / WHEEL).record.dirty


def test_plan_test_and_a_dry_run_of_publish(built, windows):
    assert windows(built.windows, "plan", "--json") == wheelmill_json(built.linux, "plan")
    windows(built.windows, "test")
    said = windows(built.windows, "publish", "--new-index")
    assert WHEEL.removeprefix("dist/") in said
    assert not (built.windows / "site").exists()


def test_init_writes_the_workflows_that_linux_writes(built, wine, windows, tmp_path):
    words = ("init", "--wheelmill", "git+https://example.invalid/wheelmill@v1")
    converted = clone(built.origin, tmp_path / "a/demo", FOR_WINDOWS)
    windows(wine.prefix / "drive_c", *words, converted)  # from another drive
    wheelmill(plain := clone(built.origin, tmp_path / "b/demo", FOR_LINUX), *words)
    written = [path.relative_to(plain) for path in plain.glob(".github/**/*.y*ml")]
    assert len(written) >= 3
    for name in (*written, "noxfile.py"):
        assert (converted / name).read_bytes() == (plain / name).read_bytes()
        assert (converted / name).read_bytes().count(b"\n") > 3


def test_the_cache_is_shown_and_pruned(built, windows):
    assert any(windows.cache.glob("work/*/git/objects/*/*"))
    assert NAME in windows(built.windows, "cache")
    windows(built.windows, "cache", "prune", "work", "sdists")
    assert not any(windows.cache.glob("work/*"))


@pytest.fixture(params=["linux", "windows"])
def cuda_wheel(request, compiler, tmp_path):
    library = compiler.library(compiler.cuda("scale", "8.0;9.0"))
    options = {"version": "1.0+cu128"}
    if request.param == "linux":
        return make_wheel(tmp_path / NAME, {"demo/libdemo.so": library}, **options)
    files = {"demo/demo.dll": compiler.dll(library)}
    return make_wheel(tmp_path / NAME, files, tag="py3-none-win_amd64", **options)


def test_a_wheel_is_read_sliced_and_indexed_as_on_linux(cuda_wheel, windows):
    folder, name = cuda_wheel.parent, cuda_wheel.name
    assert NAME in windows(folder, "verify", f"../{NAME}/absent.whl", expect=2)
    for words in (("inspect", name), ("verify", name, "--gpus", "8.0;9.0")):
        assert windows(folder, *words, "--json") == wheelmill_json(folder, *words)
        windows(folder, *words)
    windows(folder, "slice", name, "--gpus", "9.0", "--output", "here")
    wheelmill(folder, "slice", name, "--gpus", "9.0", "--output", "there")
    (here,), (there,) = folder.glob("here/*.whl"), folder.glob("there/*.whl")
    assert (here.name, members(here)) == (there.name, members(there))
    assert "8.0" in windows(folder, "diff", name, f"here/{here.name}", expect=1)
    windows(folder, "index", "there", "--output", "a")
    wheelmill(folder, "index", "there", "--output", "b")
    sites = [
        {path.relative_to(site): path.read_bytes() for path in site.rglob("*") if path.is_file()}
        for site in (folder / "a", folder / "b")
    ]
    assert sites[0] == {name: text for name, text in sites[1].items() if name.suffix != ".lock"}


@pytest.fixture(scope="module")
def with_torch(wine, tmp_path_factory):
    """An environment with PyPI's torch for Windows, which has no CUDA."""
    folder = tmp_path_factory.mktemp("torch") / "an env"
    wine.run("python", "-m", "venv", "--without-pip", folder).check_returncode()
    install_for_windows(folder / "Lib/site-packages", "torch==2.10.0")
    return folder


def test_doctor_knows_windows_torch(windows, with_torch, compiler, tmp_path):
    env = ("--env", with_torch)
    sound = windows(tmp_path, "doctor", *env)
    assert all(text in sound for text in ("No fault", "windows-amd64", "2.10.0 (no CUDA)"))
    (tmp_path / "shadow/torch").mkdir(parents=True)
    (tmp_path / "shadow/torch/__init__.py").write_text("raise ImportError('not this one')")
    shadowed = windows(
        tmp_path, "doctor", *env, expect=1, PYTHONPATH=windows_path(tmp_path / "shadow")
    )
    assert "$env:PYTHONPATH = $null" in shadowed
    library = compiler.dll(compiler.library(compiler.cuda("scale", "9.0")))
    files = {"demo/_C.pyd": library, "demo/__init__.py": "import torch\nfrom . import _C"}
    path = make_wheel(
        tmp_path, files, version="1.0+cu128", tag="cp312-cp312-win_amd64", requires=["torch==2.9.0"]
    )
    assert "It needs torch==2.9.0" in windows(tmp_path, "doctor", path, *env, expect=1)
    install_for_windows(with_torch / "Lib/site-packages", "--no-deps", str(path))
    broken = windows(tmp_path, "doctor", *env, expect=1)
    assert "does not import: it is built for torch 2.9.0" in broken
    assert f'--python "{windows_path(with_torch)}\\Scripts\\python.exe" "torch==2.9.0"' in broken


def test_the_front_pages_line_runs_in_cmd(wine, with_torch, tmp_path):
    (tmp_path / "line.cmd").write_text(
        f'@call "{windows_path(with_torch)}\\Scripts\\activate"\n@{PROBE}\n'
    )
    done = wine.run("cmd", "/c", "line.cmd", cwd=tmp_path)
    expected = (
        rf"GPU None\nSystem Windows AMD64 *\nPython {PYTHON}\.\d+\ntorch 2.10.0\+cpu CUDA None\n"
    )
    assert re.fullmatch(expected, done.stdout), done.stdout
