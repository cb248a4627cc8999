"""Make the sdist that every wheel is built from."""

import re
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from wheelmill._base.errors import StepError
from wheelmill._base.files import code_digest, digest, sha256_file
from wheelmill._base.git import git_output
from wheelmill._build.archives import pack_sdist, unpack_sdist
from wheelmill._build.backend import prepare_backend, work_folder
from wheelmill._build.compilers import compiler_env
from wheelmill._plan.variant import Variant
from wheelmill._project.identity import read_identity
from wheelmill._project.package import Package
from wheelmill._project.source import Source, read_source
from wheelmill._targets.platform import host_platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.workshop import Workshop


@dataclass(frozen=True)
class Sdist:
    path: Path
    sha256: str
    folder: Path  # its contents, unpacked
    left_out: tuple[str, ...]  # files of the project that it does not hold


def identify(variant: Variant, workshop: Workshop) -> Package:
    """Learn a name and version that only the build backend knows."""
    folder = _entry(variant, read_source(variant.package.folder, (workshop.cache.root,)), workshop)
    name, version = read_identity(folder / "src", {})
    return variant.package.identified_as(name or "", version or "")


def make_sdist(variant: Variant, workshop: Workshop, dist: Path) -> Sdist:
    package = variant.package
    source = read_source(package.folder, (workshop.cache.root, dist.resolve()))
    folder = _entry(variant, source, workshop)
    (path,) = folder.glob("*.tar.gz")
    if path.name != variant.sdist:
        advice = "Make the project's version the same however it is read."
        if variant.nightly_commit:
            advice = "--nightly needs a version that is written out, or comes from setuptools-scm."
        raise StepError(f"The plan has {variant.sdist}, but the backend made {path.name}. {advice}")
    left_out = tuple(name for name in source.files if not (folder / "src" / name).exists())
    return Sdist(path, sha256_file(path), folder / "src", left_out)


def _entry(variant: Variant, source: Source, workshop: Workshop) -> Path:
    package = variant.package
    nightly = variant.version if variant.nightly_commit else None
    # A version that the backend computes may come from tags, which no file shows.
    tags = git_output(package.folder, "describe", "--tags", "--always") if package.dynamic else None
    requirements = workshop.pins.of(needs.build_requirements(package))
    key = digest(source.digest, nightly, tags, package.env, requirements, code_digest("_build"))

    def fill(folder: Path) -> None:
        if (source.folder / "PKG-INFO").is_file() and not nightly:
            source.copy_to(folder / "src")  # an unpacked sdist already
        else:
            _build(variant, source, workshop, folder / "src")
        name, version = read_identity(folder / "src", {})
        made = package.identified_as(name or "", version or "")
        pack_sdist(folder / "src", folder / f"{made.file_stem}-{made.version}.tar.gz")

    return workshop.cache.entry("sdists", key, fill)


def _build(variant: Variant, source: Source, workshop: Workshop, destination: Path) -> None:
    package, host = variant.package, host_platform()
    backend = prepare_backend(variant, workshop)
    backend.venv()
    # A setup.py lists its CUDA sources only when it finds a toolkit.
    toolchain = None
    if variant.cuda and host and host.is_linux and (package.folder / "setup.py").is_file():
        toolchain = workshop.toolchain(variant.cuda, host, variant.glibc, package.toolchain)
    name = package.name or package.folder.name
    with (
        work_folder(workshop, f"sdist-{digest(name)}") as work,
        workshop.reporter.step(f"Make the sdist of {name}") as progress,
    ):
        source.copy_to(work / "src")
        env = {}
        if toolchain:
            cache = workshop.cache.root
            env = compiler_env(
                toolchain,
                variant.targets,
                work=work,
                cache=cache,
                python=backend.python,
                sccache=None,
            )
        if variant.nightly_commit:
            _set_version(work / "src", package.version, variant.version)
            env["SETUPTOOLS_SCM_PRETEND_VERSION"] = variant.version
        log = workshop.cache.new_log(f"{name}-sdist")
        unpack_sdist(backend.build("sdist", work, env, log, progress), destination)


def _set_version(folder: Path, old: str, new: str) -> None:
    pyproject, script = folder / "pyproject.toml", folder / "setup.py"
    if pyproject.is_file():
        document = tomlkit.parse(pyproject.read_text(encoding="utf-8-sig"))
        if "version" in (project := document.get("project", {})):
            project["version"] = new
            pyproject.write_text(tomlkit.dumps(document), encoding="utf-8")
            return
    if script.is_file():
        literal = rb"(?i)(version\w*\s*=\s*['\"])" + re.escape(old).encode() + rb"(?=['\"])"
        script.write_bytes(re.sub(literal, rb"\g<1>" + new.encode(), script.read_bytes()))
