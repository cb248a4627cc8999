"""Give a backend a project's files, and have it name them or make their sdist."""

import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeGuard

from packaging.version import Version

from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import code_digest, digest, write_text
from wheelmill._base.git import UNSHALLOW, commit_everything, fence_in
from wheelmill._build.compile.backend import Backend, Run, build_venv, work_folder
from wheelmill._build.compile.compilers import compiler_env
from wheelmill._build.compile.cures import BackendError
from wheelmill._build.compile.journal import Journal
from wheelmill._build.engines.windows import WindowsEngine
from wheelmill._build.sources import as_on_linux, edits
from wheelmill._build.sources.archives import pack_sdist, unpack_sdist
from wheelmill._plan.variant import CompiledSetup, CompiledVariant, Setup, Variant, lacks_toolkit_on
from wheelmill._project.build_files import BuildFiles
from wheelmill._project.macos import read_mac_settings
from wheelmill._project.package import Identity, read_identity
from wheelmill._project.snapshot import Snapshot, frozen, read_whole
from wheelmill._project.version import restated
from wheelmill._targets.label import WheelName
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.pack import member_hashes, read_metadata

# For a plan in which nothing goes by the version.
NO_VERSION = "0"


def lay_out(files: Snapshot, backend: Backend) -> None:
    backend.extra_env |= fence_in(backend.work)
    files.copy_to(backend.work / "src")
    if files.history:
        files.history.attach(backend.work / "src", backend.work / "git")
    backend.subfolder = files.subfolder
    if files.nightly:
        for name, content in (restated(backend.project, files.nightly) or {}).items():
            (backend.project / name).write_bytes(content)
        backend.extra_env["SETUPTOOLS_SCM_PRETEND_VERSION"] = files.nightly


def _is_sdist(files: Snapshot) -> bool:
    return "PKG-INFO" in files.contents and not files.nightly


@dataclass(eq=False)
class Sdist:
    """It is made when it is first needed, since wheels are built from the tree."""

    maker: Variant  # whose settings make it
    toolbox: Toolbox
    is_clean: bool
    is_published: bool  # those of a package's other CUDA versions and torches are only looked at
    # What came of building a wheel from it, for the pure wheel (True) and for a CUDA wheel.
    trials: dict[bool, str | None] = field(default_factory=dict)

    @cached_property
    def tree(self) -> Snapshot:
        """What it is made from."""
        return project_files(self.maker)

    @cached_property
    def _outcome(self) -> Path | StepError:
        try:
            entry = _entry(self.maker, self.tree, self.toolbox, self.is_clean)
            _check_identity(self.maker, _identity_of(entry / "src", self.maker))
        except StepError as error:
            return error
        return entry

    @property
    def entry(self) -> Path:
        if isinstance(self._outcome, StepError):
            raise self._outcome
        return self._outcome

    @cached_property
    def contents(self) -> Snapshot:
        return read_whole(self.entry / "src", with_git=_is_sdist(self.tree))

    @cached_property
    def left_out(self) -> list[str]:
        """The tree's files that it does not hold, named from the project's folder."""
        held = set(self.contents.files)
        return sorted(self.tree.project_names - held)

    @property
    def is_whole(self) -> bool:
        """Whether it holds all that a build could ask for, git's answers included."""
        return not self.left_out and not BuildFiles(self.tree.project).needs_repository()

    def lacks(self, read: Collection[str], wheel: Path) -> str | None:
        """In words, the files that it left out, though a compiler read them or a wheel has them."""
        members = set(member_hashes(wheel))

        def is_packed(name: str) -> bool:
            parts = name.split("/")  # a package may lie in src/, or deeper
            return any("/".join(parts[start:]) in members for start in range(len(parts) - 1 or 1))

        names = [name for name in self.left_out if name in read or is_packed(name)]
        return f"it lacks {listing(names, 3)}" if names else None

    @property
    def why_unfit(self) -> str | None:
        """Known once a wheel has been built."""
        path = self.entry / "unfit"
        marked = path.read_text("utf-8", "replace") if path.exists() else None
        return marked or next(filter(None, self.trials.values()), None)

    def mark_unfit(self, reason: str) -> None:
        write_text(self.entry / "unfit", reason)

    def packed(self, name: str, toolbox: Toolbox) -> Path:
        made = _identity_of(self.entry / "src", self.maker).version
        if Version(made) != Version(self.maker.version):
            raise StepError(
                f"The backend gave {name} the version {made}. Take it from setuptools-scm "
                "unchanged, or write it out in pyproject.toml."
            )

        modes = self.tree.project_modes if sys.platform == "win32" else None

        def fill(folder: Path) -> None:
            with toolbox.reporter.step(f"Pack {name}"):
                pack_sdist(self.contents.project, folder / name, modes)

        key = digest(name, self.contents.digest, modes, code_digest())
        return toolbox.cache.entry("sdists", f"packed-{key}", fill) / name


def identify(
    setup: Setup, toolbox: Toolbox, needs_version: bool = True, unknown: str | None = None
) -> Identity:
    """Learn a name and version that only the build backend knows.

    `unknown` stands for the version of a package whose script cannot run on this machine. No
    wheel of such a package is built here.
    """
    name, host = setup.package.stated_name, Platform.host()
    if name and not needs_version:
        return Identity(name, NO_VERSION)
    try:
        return _ask_backend(setup, toolbox)
    except BackendError as error:
        if not lacks_toolkit_on(host, setup):
            raise
        cause = f"its build script fails on {host}, where it has no CUDA toolkit"
        advice = "Run this on Linux, or state its name and version in pyproject.toml."
        if not (name and unknown):
            error.args = (f"{error}\nhint: {setup.package.title} is not named: {cause}. {advice}",)
            raise
        toolbox.reporter.note(
            f"The version of {name} is not known, and {unknown} stands for it: {cause}. {advice}"
        )
        return Identity(name, unknown)


def _ask_backend(setup: Setup, toolbox: Toolbox) -> Identity:
    files, title = frozen(setup.package.tree, toolbox.cache).snapshot, setup.package.title
    assert files

    def ask(files: Snapshot) -> Identity:
        def fill(folder: Path) -> None:
            (folder / "PKG-INFO").write_bytes(_metadata(setup, files, toolbox, folder))
            _identity_of(folder, setup)

        def carry_over(earlier: Path, _: edits.Edits, folder: Path) -> None:
            shutil.copyfile(earlier / "PKG-INFO", folder / "PKG-INFO")

        name = f"metadata-{digest(_seen_by_backend(setup, toolbox))}"
        entry = edits.entry(toolbox.cache, "sdists", name, files, fill, carry_over)
        return _identity_of(entry, setup)

    if not files.history or not files.history.is_shallow:
        return ask(files)
    try:
        identity = ask(files)
    except StepError as error:
        hint = f"hint: This clone is shallow. If git gives the version: {UNSHALLOW}"
        error.args = (f"{error}\n{hint}",)
        raise
    # The backend itself shows whether the missing commits matter: it is asked again, with some.
    scratch = toolbox.cache.scratch()
    deeper = ask(replace(files, history=files.history.deepened(scratch.folder / "git")))
    if deeper != identity or Version(identity.version) == Version("0"):
        raise InputError(
            "shallow-clone",
            f"The version of {title} comes from git, and this clone is too shallow to give it: "
            f"it would be {identity.version}. {UNSHALLOW}",
        )
    return identity


def _metadata(setup: Setup, files: Snapshot, toolbox: Toolbox, entry: Path) -> bytes:
    """By the cheapest way that the backend has. Like pip, it does not need an sdist to work."""
    title = f"Ask for the name and version of {setup.package.title}"
    # Meson's backend has no such hook, and would only be started for nothing.
    if setup.package.build_backend != "mesonpy":
        with _backend(setup, files, toolbox, title, "metadata") as backend:
            with edits.Watch(files, backend) as watch:
                folder = backend.metadata()
            if folder:
                watch.save(entry, {})
                return (folder / "METADATA").read_bytes()
    with suppress(StepError):
        return (_entry(setup, files, toolbox) / "src/PKG-INFO").read_bytes()
    with _backend(setup, files, toolbox, title, "metadata", Run("arguments")) as backend:
        return read_metadata(backend.build("wheel"))


def project_files(variant: Variant) -> Snapshot:
    assert variant.package.tree.snapshot, "only a plan that is made for building has one"
    return replace(variant.package.tree.snapshot, nightly=variant.nightly_version)


def check_version(wheel: Path, variant: Variant, files: Snapshot) -> None:
    """The plan's version is written over the wheel's, which must not hide another."""
    if not _is_sdist(files):  # where PKG-INFO has the last word
        made = WheelName.parse(wheel.name)
        _check_identity(variant, Identity(made.name, made.version.public))


def wheel_difference(own: Path, from_sdist: Path, dated: Collection[str] = ()) -> str | None:
    """In words, how the wheel that an sdist gives falls short of the tree's.

    The files in `dated` hold the time of their build, so their bytes tell nothing.
    """
    expected, found = member_hashes(own), member_hashes(from_sdist)
    if missing := [name for name in expected if name not in found]:
        return f"a wheel that is built from it lacks {listing(missing, 3)}"
    if changed := [
        name for name in expected if found[name] != expected[name] and name not in dated
    ]:
        return f"a wheel that is built from it differs in {listing(changed, 3)}"
    return None


def _check_identity(variant: Variant, made: Identity) -> None:
    if not variant.is_made_as(made.name, Version(made.version)):
        raise StepError(
            f"The plan has {variant.name} {variant.version}, but the backend made "
            f"{made.name} {made.version}. Make the project's version the same however it is read."
        )


def _entry(setup: Setup, tree: Snapshot, toolbox: Toolbox, is_clean: bool = False) -> Path:
    is_sdist_already = _is_sdist(tree)

    def fill(folder: Path) -> None:
        if is_sdist_already:
            tree.copy_to(folder / "src")
        else:
            _build(setup, tree, toolbox, folder)
        _identity_of(folder / "src", setup)

    def carry_over(earlier: Path, edited: edits.Edits, folder: Path) -> None:
        shutil.copytree(earlier / "src", folder / "src", symlinks=True)
        for member, name in edited.items():
            shutil.copyfile(tree.folder / name, folder / "src" / member.partition("/")[2])

    def is_current(folder: Path) -> bool:
        return not is_clean or toolbox.cache.is_new(folder)

    name = digest(None if is_sdist_already else _seen_by_backend(setup, toolbox))
    return edits.entry(toolbox.cache, "sdists", name, tree, fill, carry_over, is_current)


def _seen_by_backend(setup: Setup, toolbox: Toolbox) -> tuple[object, ...]:
    """All that may change what it packs, besides the files."""
    package, declared = setup.package, setup.package.declared
    requirements = toolbox.pins.of(needs.build_requirements(package))
    settings = (
        declared.env,
        declared.pure_env,
        declared.config_settings,
        declared.no_adjust,
        declared.passed_env(),
    )
    gpus = (setup.cuda, setup.targets) if isinstance(setup, CompiledSetup) else None
    toolkit = (declared.toolchain, declared.gcc) if _gets_toolkit(setup) else None
    return setup.python, setup.torch, gpus, toolkit, settings, requirements, code_digest()


def _gets_toolkit(setup: Setup) -> TypeGuard[CompiledSetup]:
    is_wanted = isinstance(setup, CompiledSetup) and setup.package.sdist_needs_toolkit
    return is_wanted and not lacks_toolkit_on(Platform.host(), setup)


def _identity_of(sdist: Path, setup: Setup) -> Identity:
    if not (identity := read_identity(sdist)):
        message = f"The backend gives {setup.package.folder} no name or version. Set both."
        raise InputError("no-version", message)
    return identity


def _build(setup: Setup, tree: Snapshot, toolbox: Toolbox, entry: Path) -> None:
    title = f"Make the sdist of {setup.package.title}"
    with _backend(setup, tree, toolbox, title, "sdist") as backend:
        # Meson packs the last commit, and not the files that lie there.
        if setup.package.build_backend == "mesonpy":
            commit_everything(backend.work / "src", backend.work / "git")
        with edits.Watch(tree, backend) as watch:
            archive = backend.build("sdist")
        unpack_sdist(archive, entry / "src")
        as_on_linux.mend_sdist(entry / "src", tree)
        if watch.is_of_use:
            top, made = archive.name.removesuffix(".tar.gz"), read_whole(entry / "src").contents
            watch.save(entry, {f"{top}/{name}": sha256 for name, (_, sha256) in made.items()})


@contextmanager
def _backend(
    setup: Setup, tree: Snapshot, toolbox: Toolbox, title: str, purpose: str, run: Run | None = None
) -> Iterator[Backend]:
    package, host, toolchain, windows = setup.package, Platform.host(), None, None
    build_venv(setup, toolbox)
    if isinstance(setup, CompiledSetup) and host.is_linux and (_gets_toolkit(setup) or run):
        toolchain = toolbox.toolchain(setup.cuda, host, setup.glibc, package.declared)
    elif _gets_toolkit(setup) and isinstance(setup, CompiledVariant) and host.is_windows:
        # Meson looks for its compilers even to make an sdist.
        windows = WindowsEngine(setup, toolbox, with_msvc=package.build_backend == "mesonpy")
    elif isinstance(setup, CompiledSetup) and host.is_macos and not setup.cuda:
        setup = _with_mac_env(setup, host)
    with (
        work_folder(toolbox, f"sdist-{digest(package.title)}") as work,
        toolbox.reporter.step(title) as progress,
    ):
        log = toolbox.cache.new_log(f"{package.title}-{purpose}")
        journal = Journal(package.title, toolbox.reporter)
        backend = Backend(toolbox, setup, work, log, progress, journal, run=run or Run())
        lay_out(tree, backend)
        if windows:
            backend.extra_env |= windows.env(backend, None)
        if isinstance(setup, CompiledSetup) and toolchain:
            backend.extra_env |= compiler_env(toolchain, setup, backend, sccache=None)
        try:
            yield backend
        except StepError as error:
            raise backend.explained(error) from None


def _with_mac_env(setup: CompiledSetup, mac: Platform) -> CompiledSetup:
    """The project's switch for doing without CUDA may be among its settings for cibuildwheel."""
    package, own = setup.package, read_mac_settings(setup.package, setup.python, mac).env
    declared = package.declared.model_copy(update={"env": {**package.declared.env, **own}})
    return replace(setup, package=replace(package, declared=declared))
