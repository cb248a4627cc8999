"""The macOS engine, on Linux. cibuildwheel is the real one, and so is a published wheel's code."""

import json
import re
import shutil
import sys
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from cibuildwheel.environment import parse_environment
from cibuildwheel.platforms import macos as their_steps

from helpers import as_a_mac
from helpers.compiling import run
from helpers.projects import commit_all, git, replace_in
from helpers.wheelcraft import make_wheel
from wheelmill._base.errors import StepError
from wheelmill._base.files import sha256_file
from wheelmill._build.engines import cibw, macos
from wheelmill._targets.platform import MACOS_ARM64, MACOS_X86_64, Platform, oldest_macos
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.uv import run_uv
from wheelmill._wheel.evidence import load_evidence, path_of, save_evidence
from wheelmill._wheel.pack import member_hashes
from wheelmill._wheel.read import read_facts

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are for Linux")
PYTHON = "{}.{}".format(*sys.version_info)
TAG = "cp{0}{1}-cp{0}{1}-macosx_14_0_arm64".format(*sys.version_info)
MATRIX = f"""
packages:
  - path: .
    python: {PYTHON}
    pass-env: MAC_NOTES
    env: {{WITH_CUDA: 1, OF_MATRIX: kept}}
    config-settings: {{ours: a b, both: ours}}
cuda: [12.8, 13.0]
gpus: 9.0
platforms: macos-arm64
release: {{index: {{folder: site, layout: "whl/{{cuda.label}}"}}}}
"""
PYPROJECT = """
[build-system]
requires = ["setuptools==80.8.0"]
build-backend = "backend"
backend-path = ["."]

[tool.cibuildwheel]
skip = "*"
test-command = "exit 1"
build-frontend = {name = "pip", args = ["--no-build-isolation"]}

[tool.cibuildwheel.macos]
before-all = "echo all > {project}/steps"
before-build = '''
pip install setuptools==75.1.0
echo build >> "{package}/steps"  # the lock's comes next
'''
config-settings = {both = "{package}"}
environment = {MACOSX_DEPLOYMENT_TARGET = "14.2", WITH_CUDA = "0", FOUND = "$(echo late)"}
"""
BACKEND = """
import json, os, pathlib, setuptools
from setuptools import build_meta
from setuptools.build_meta import build_sdist, prepare_metadata_for_build_wheel

def get_requires_for_build_wheel(config_settings=None):
    return ["six", "torch==1.0"]

def build_wheel(folder, config_settings=None, metadata_directory=None):
    import six
    seen = {"env": dict(os.environ), "settings": config_settings, "folder": os.getcwd()}
    seen |= {"setuptools": setuptools.__version__, "steps": open("steps").read().split()}
    if "TORCH_INSTALL_PREFIX" in os.environ:
        import torch
        seen["torch"] = torch.__file__
    pathlib.Path(os.environ["MAC_NOTES"], "backend").write_text(json.dumps(seen))
    return build_meta.build_wheel(folder)
"""
# Like many, it cannot even give its version without CUDA, unless it is told to do without.
SETUP = """
import os, subprocess
from setuptools import Distribution, setup

if os.environ["WITH_CUDA"] != "0":
    subprocess.check_call(["nvcc", "--version"])

class Compiled(Distribution):
    def has_ext_modules(self):
        return True

setup(name="markupsafe", version=".".join("10"), packages=["markupsafe"], distclass=Compiled,
      package_data={"markupsafe": ["*.so"]}, long_description="A sample.",
      long_description_content_type="text/plain",
      options={"bdist_wheel": {"plat_name": os.getenv("PLATFORM", "macosx_14_0_arm64")}})
"""


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    run(
        *(sys.executable, "-m", "pip", "download", "markupsafe==3.0.2", "--only-binary=:all:"),
        *(f"--python-version={PYTHON}", "--platform=macosx_11_0_arm64", "--dest", folder),
    )
    return next(folder.glob("*.whl"))


@pytest.fixture
def project(tmp_path, published, monkeypatch):
    (folder := tmp_path / "a project").mkdir()
    with zipfile.ZipFile(published) as wheel:
        wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith("markupsafe/")])
    files = {"matrix.yaml": MATRIX, "pyproject.toml": PYPROJECT, "setup.py": SETUP}
    files |= {"backend.py": BACKEND, ".gitignore": "/dist/\n/site/\n"}
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MAC_NOTES", str(tmp_path))
    monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(tmp_path / "the cache"))
    monkeypatch.setattr(Platform, "host", lambda: MACOS_ARM64)
    monkeypatch.setattr(Toolbox, "python", lambda *_: Path(sys.executable))
    monkeypatch.setattr(cibw, "PROGRAM", (sys.executable, "-P", as_a_mac.__file__))
    git(folder, "init")
    commit_all(folder)
    return folder


@on_linux
@pytest.mark.integration
def test_the_projects_own_settings_build_it_and_it_joins_the_release(
    project, published, tmp_path, cli, monkeypatch
):
    monkeypatch.setenv("A_SECRET", "not for the build")
    code, said = cli("build", "--all")
    assert code == 0, said
    wheel = project / f"dist/markupsafe-1.0-{TAG}.whl"
    seen = json.loads((tmp_path / "backend").read_text())
    assert (seen["steps"], seen["setuptools"]) == (["all", "build"], "80.8.0")
    assert seen["settings"] == {"ours": "a b", "both": seen["folder"]}
    names = ("WITH_CUDA", "OF_MATRIX", "FOUND", "MACOSX_DEPLOYMENT_TARGET", "A_SECRET")
    assert list(map(seen["env"].get, names)) == ["0", "kept", "late", "14.2", None]
    assert (tmp_path / "delocate").read_text().split("\n")[:3] == ["", "--require-archs", "arm64"]

    (library,) = (name for name in member_hashes(published) if name.endswith(".so"))
    assert member_hashes(wheel)[library] == member_hashes(published)[library]
    assert read_facts(wheel).record.label.is_for_cpu
    checks = cli("verify", wheel, "--matrix", "matrix.yaml", "--json")[1]["wheels"][0]["checks"]
    on_libraries = ("platform-tag", "loading", "python-abi", "torch-abi", "rpath", "cuda-label")
    assert {checks[name] for name in on_libraries} == {"skipped"}
    assert checks["record"] == checks["metadata"] == "passed"
    assert cli("build", "--json")[1]["wheels"][0]["status"] == "up to date"

    # Only a Mac could load it. That it is tried shows that a broken one would not pass there.
    monkeypatch.setattr("wheelmill._testing.sandbox.Sandbox.install_wheel", unpacking(wheel))
    code, said = cli("test", "--current-torch")
    assert code == 1 and f"{library} does not load" in said
    git(project, "tag", "v1.0")
    assert cli("publish")[0] == 1

    for result in load_evidence(wheel.parent, sha256_file(wheel)):
        if result.outcome == "failed":  # as a Mac would have it
            path_of(wheel.parent, result).unlink()
            save_evidence(wheel.parent, replace(result, outcome="passed"))
    code, said = cli("publish", "--upload")
    assert code == 0, said
    index = ("--default-index", (project / "site/whl/cpu").as_uri())
    mac = ("--python", sys.executable, "--python-platform", "aarch64-apple-darwin")
    install = ("pip", "install", "markupsafe", "--target", tmp_path / "mac", *index, *mac)
    run_uv(*install, what="Installing", env={"MACOSX_DEPLOYMENT_TARGET": "14.0"})
    assert (tmp_path / "mac" / library).is_file()


def unpacking(wheel):
    return lambda sandbox: shutil.unpack_archive(wheel, sandbox.site, "zip")


@on_linux
@pytest.mark.integration
def test_the_matrixs_torch_is_built_with_and_left_out_by_delocate(
    project, tmp_path, cli, monkeypatch
):
    (layer := tmp_path / "a layer").joinpath("torch").mkdir(parents=True)
    (layer / "torch/__init__.py").touch()
    (layer / "setuptools.py").write_text("raise SystemExit('this came with torch')")
    monkeypatch.setattr(macos, "torch_of", lambda *_: SimpleNamespace(key="torch"))
    for module in ("engines.macos", "compile.backend"):
        monkeypatch.setattr(f"wheelmill._build.{module}.importable_torch", lambda *_: layer)
    own_torch = make_wheel(tmp_path / "own", {}, name="torch", module="torch", tag="py3-none-any")
    replace_in(project / "pyproject.toml", "setuptools==75.1.0", str(own_torch))
    replace_in(
        project / "matrix.yaml", "    env:", "    torch: 2.10.0\n    torch-abi: unstable\n    env:"
    )
    code, said = cli("build")
    assert code == 0, said
    assert json.loads((tmp_path / "backend").read_text())["torch"] == str(
        layer / "torch/__init__.py"
    )
    searched, *arguments = (tmp_path / "delocate").read_text().splitlines()
    assert (searched, arguments[-2:]) == (str(layer / "torch/lib"), ["--exclude", "/torch/lib/"])
    facts = read_facts(project / f"dist/markupsafe-1.0+cpu.torch2.10-{TAG}.whl")
    assert list(map(str, facts.distribution.requirements.all)) == ["torch==2.10.0"]


@pytest.mark.parametrize("repair", ["", "mine {wheel}"])
def test_a_projects_own_repair_is_left_as_it_is(repair):
    own = SimpleNamespace(repair=repair, has_own_repair=True)
    assert macos.repair_command(own, Path("layer")) == repair


@pytest.mark.parametrize(
    ("made", "is_taken"),
    [
        ("macosx_14_0_arm64", True),
        ("macosx_11_0_arm64", True),
        ("macosx_10_13_universal2", True),
        ("macosx_15_0_arm64", False),
        ("macosx_11_0_x86_64", False),
    ],
)
def test_the_planned_tag_never_promises_more_than_the_builds(made, is_taken):
    variant = SimpleNamespace(macos="14.2", platform=MACOS_ARM64, wheel="planned.whl")
    with nullcontext() if is_taken else pytest.raises(StepError, match="DEPLOYMENT_TARGET"):
        macos.check_target(Path(f"a-1-cp312-cp312-{made}.whl"), variant)


@on_linux
@pytest.mark.parametrize("mac", [MACOS_ARM64, MACOS_X86_64], ids=str)
def test_the_usual_target_is_cibuildwheels(mac, tmp_path, monkeypatch):
    def virtualenv(version, python, folder, *_, **__):
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/pip").touch()
        return {"BIN": str(folder / "bin")}

    as_a_mac.install(monkeypatch.setattr)
    monkeypatch.setattr(their_steps, "virtualenv", virtualenv)
    monkeypatch.setattr(their_steps, "call", lambda *words, env, **_: f"{env['BIN']}/{words[-1]}")
    ours, theirs = {}, {}
    for each in their_steps.all_python_configurations():
        if re.fullmatch(rf"cp3\d\dt?-macosx_{mac.machine}", name := each.identifier):
            *_, env = their_steps.setup_python(
                tmp_path / name, each, None, parse_environment(""), "pip"
            )
            ours[name], theirs[name] = (
                oldest_macos(each.version, mac),
                env["MACOSX_DEPLOYMENT_TARGET"],
            )
    assert ours == theirs != {}
