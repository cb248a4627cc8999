"""Make the sdist that every wheel is built from."""

import re
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import code_digest, digest, sha256_file
from wheelmill._base.git import git_output
from wheelmill._build.archives import pack_sdist, unpack_sdist
from wheelmill._build.backend import Backend, build_venv, work_folder
from wheelmill._build.compilers import compiler_env
from wheelmill._plan.variant import CudaSetup, Setup, Variant
from wheelmill._project.identity import Identity, read_identity
from wheelmill._project.source import Source, read_source
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.workshop import Workshop

# A package's own version, and the one that a nightly gives it.
_Nightly = tuple[str, str] | None


@dataclass(frozen=True)
class Sdist:
    path: Path
    sha256: str
    folder: Path  # its contents, unpacked
    left_out: tuple[str, ...]  # files of the project that it does not hold


def identify(setup: CudaSetup, workshop: Workshop) -> Identity:
    """Learn a name and version that only the build backend knows."""
    source = read_source(setup.package.folder, (workshop.cache.root,))
    return _identity_of(_entry(setup, source, workshop, nightly=None) / "src", setup)


def make_sdist(variant: Variant, workshop: Workshop, dist: Path) -> Sdist:
    package = variant.package
    source = read_source(package.folder, (workshop.cache.root, dist.resolve()))
    nightly = (variant.identity.version, variant.version) if variant.nightly else None
    folder = _entry(variant, source, workshop, nightly)
    (path,) = folder.glob("*.tar.gz")
    if path.name != variant.sdist:
        advice = "Make the project's version the same however it is read."
        if nightly:
            advice = "--nightly needs a version that is written out, or comes from setuptools-scm."
        raise StepError(f"The plan has {variant.sdist}, but the backend made {path.name}. {advice}")
    left_out = tuple(name for name in source.files if not (folder / "src" / name).exists())
    return Sdist(path, sha256_file(path), folder / "src", left_out)


def _entry(setup: Setup, source: Source, workshop: Workshop, nightly: _Nightly) -> Path:
    package = setup.package
    # A version that the backend computes may come from tags, which no file shows.
    describe = ("describe", "--tags", "--always")
    tags = None if package.identity else git_output(package.folder, *describe)
    requirements = workshop.pins.of(needs.build_requirements(package))
    key = digest(source.digest, nightly, tags, package.env, requirements, code_digest("_build"))

    def fill(folder: Path) -> None:
        if (source.folder / "PKG-INFO").is_file() and not nightly:
            source.copy_to(folder / "src")  # an unpacked sdist already
        else:
            _build(setup, source, workshop, nightly, folder / "src")
        made = _identity_of(folder / "src", setup)
        pack_sdist(folder / "src", folder / f"{made.file_stem}-{made.version}.tar.gz")

    return workshop.cache.entry("sdists", key, fill)


def _identity_of(sdist: Path, setup: Setup) -> Identity:
    if not (identity := read_identity(sdist)):
        raise InputError(f"The sdist of {setup.package.folder} has no name or version. Set both.")
    return identity


def _build(setup: Setup, source: Source, workshop: Workshop, nightly: _Nightly, to: Path) -> None:
    package, host, toolchain = setup.package, Platform.host(), None
    build_venv(setup, workshop)
    if isinstance(setup, CudaSetup) and host.is_linux and package.sdist_needs_toolkit:
        toolchain = workshop.toolchain(setup.cuda, host, setup.glibc, package.toolchain)
    with (
        work_folder(workshop, f"sdist-{digest(package.title)}") as work,
        workshop.reporter.step(f"Make the sdist of {package.title}") as progress,
    ):
        source.copy_to(work / "src")
        log = workshop.cache.new_log(f"{package.title}-sdist")
        backend = Backend(workshop, setup, work, log, progress)
        if isinstance(setup, CudaSetup) and toolchain:
            backend.extra_env |= compiler_env(toolchain, setup.targets, backend, sccache=None)
        if nightly:
            _set_version(work / "src", *nightly)
            backend.extra_env["SETUPTOOLS_SCM_PRETEND_VERSION"] = nightly[1]
        unpack_sdist(backend.build("sdist"), to)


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
