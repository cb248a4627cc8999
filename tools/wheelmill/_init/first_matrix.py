"""A first matrix that plans as it stands: the project's own release, or else a small one."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._init.axes import DEFAULT_CUDA, Axes, Axis, Wishes
from wheelmill._init.build_scripts import BuildScripts, GpuList
from wheelmill._init.builds import Builds
from wheelmill._init.first_release import FirstRelease
from wheelmill._init.first_settings import (
    as_list,
    glibc_lines,
    label_lines,
    origin,
    quoted,
    settings_lines,
)
from wheelmill._init.shell import Repository
from wheelmill._init.workflows import Workflow
from wheelmill._plan.plan import Plan, make_plan
from wheelmill._project.document import parse_document
from wheelmill._project.macos import read_mac_settings
from wheelmill._project.matrix import MATRIX_FILE, SCHEMA_FILE, Matrix, editor_comment, parse_matrix
from wheelmill._project.package import Identity, Package
from wheelmill._targets.cuda import CPU, Cuda
from wheelmill._targets.gpus import format_targets, parse_targets
from wheelmill._targets.platform import MACOS_X86_64, Platform
from wheelmill._targets.toolkits import why_toolkit_cannot_target
from wheelmill._toolchain.toolbox import Toolbox

_GROUPS = {"sm80": "8.0, 8.6, 8.9", "sm90": "9.0", "sm100": "10.0", "sm120": "12.0"}
# For a package whose name and version only its backend can tell.
_ANY_IDENTITY = Identity("name", "1.0")
_OPTIONAL_LINE = re.compile(r"(label:|  tag:|  nightly:| {6,}\S).*  # from")
_NO_DEFAULT = (
    "# PyPI gets no `default` wheel. Each wheel requires one torch, so `pip install NAME` would",
    "# replace the torch that a user has. It gets the sdist, which pip compiles for that torch if",
    "# it is given --no-build-isolation. Send users to the index or the release page for wheels.",
)


class FirstMatrix:
    """`text` is the file. `notes` say what was guessed, and what could not be carried over."""

    def __init__(
        self,
        root: Path,
        package: Package,
        workflows: Sequence[Workflow],
        wishes: Wishes,
        toolbox: Toolbox,
    ) -> None:
        self._file, self._package, self._wishes = root / MATRIX_FILE, package, wishes
        self._path = package.folder.relative_to(root).as_posix()
        self._scripts = BuildScripts(package.folder, Repository(root))
        self._builds = builds = Builds(self._scripts, self._path, workflows)
        self._axes = Axes(package, builds.all, wishes, toolbox)
        self._gpus = self._axes.gpus(self._scripts.gpus() or builds.gpus_of_other_scripts())
        self._release = FirstRelease(root, workflows, builds.workflows)
        self._notes = [note for build in self._axes.builds for note in build.notes]
        self.is_from_project = bool(builds.all)
        plan = self._write()
        notes = (*builds.notes, *self._axes.notes, *self._notes, *self._release.notes)
        self.notes = list(dict.fromkeys((*notes, *self._guessed_wheel(plan))))

    @property
    def matrix(self) -> Matrix:
        return parse_matrix(parse_document(self.text.encode(), self._file))

    def _write(self) -> Plan:
        """A line of the project's that the plan refuses becomes a comment."""
        lines = [re.sub(r"[^\S ]|[\0-\x1f\x7f-\x9f]", "?", line) for line in self._lines()]
        while True:
            self.text = "\n".join(lines) + "\n"
            try:
                return make_plan(self.matrix, identify=lambda setup: _ANY_IDENTITY)
            except InputError as error:
                place = re.match(rf"{re.escape(str(self._file))}:(\d+): (.*)", str(error))
                if not place or not _OPTIONAL_LINE.match(line := lines[int(place[1]) - 1]):
                    raise
                lines[int(place[1]) - 1] = f"# {line}"
                setting = line.rpartition("  # from")[0].strip()
                self._notes.append(f"In the matrix, `{setting}` is only a comment. {place[2]}")

    def _lines(self) -> Iterator[str]:
        package, axes, notes = self._package, self._axes, self._notes
        python, torches = axes.values("python")[0], axes.values("torch")
        yield editor_comment(Path(SCHEMA_FILE))
        yield "# Every wheel that this project ships: `wheelmill plan` lists them."
        yield "# After a change, run `wheelmill lock`."
        yield from ("schema: 1", "", "packages:", f"  - path: {quoted(self._path)}")
        if package.python_tag:
            yield "    # It builds the wheels, which serve other Pythons too."
            yield f"    python: {python}{origin(axes.origins('python'))}"
        else:
            yield f"    python: {self._axis('python')}"
        if package.torch_abi == "unstable":
            yield f"    torch: {self._axis('torch')}"
        of_scripts = {("env", name): (each,) for name, each in self._scripts.gpu_settings().items()}
        settings = list(settings_lines(axes, of_scripts, package.declared, notes))
        yield from (*settings, "", f"cuda: {self._axis('cuda')}", "")
        yield from self._gpu_lists() if self._gpus else self._gpu_groups()
        notes += self._own_gpu_variable(settings)
        yield ""
        macs = self._macs()
        places = (*(build.where for build in axes.builds), *macs.values())
        yield f"platforms: {as_list([*axes.platforms(), *macs])}{origin(places)}"
        yield from glibc_lines(axes.builds, notes)
        yield from self._exclusions()
        yield from label_lines(self._builds.all, self._scripts.own_label(), notes)
        if package.stable_abi or (package.declared.triton and package.torch_abi == "none"):
            yield from ("", "torch:", f"  build: {torches[0]}{origin(axes.origins('torch'))}")
        yield from ("", *(default := self._default()), "", "tests:")
        yield f"  - {{python: {python}{f', torch: {torches[-1]}' if torches else ''}}}"
        yield ""
        yield from self._release.lines(has_default=not default[-1].startswith("#"))

    def _axis(self, axis: Axis) -> str:
        return as_list(self._axes.values(axis)) + origin(self._axes.origins(axis))

    def _macs(self) -> dict[Platform, str]:
        """Those of the project's that can have the matrix's wheels, each with its job's place."""
        package, macs = self._package, {}
        for mac, where in self._builds.macs.items():
            if reason := self._why_not_for(mac):
                self._notes.append(
                    f"{where}: The wheels for {mac} are left out. {reason} Keep this job, and "
                    "name its files under `release.extra-wheels`."
                )
                continue
            macs[mac] = where
            self._notes.append(
                f"{where}: macOS gets {package.title}'s wheel with no CUDA, for each of the "
                "matrix's Pythons and torches. cibuildwheel builds it, so move what this job sets "
                "or installs for the build under [tool.cibuildwheel.macos]."
            )
        return macs

    def _why_not_for(self, mac: Platform) -> str | None:
        package = self._package
        if self._wishes.cuda:
            return f"--cuda asks for CUDA {self._wishes.cuda} alone."
        if package.is_triton_only or package.declared.pure:
            return "wheelmill compiles nothing of this package there."
        if mac == MACOS_X86_64 and package.torch_abi != "none":
            return "torch has had no build for such a Mac since 2.2."
        try:
            for python in self._axes.values("python"):
                read_mac_settings(package, python, mac)
        except InputError as error:
            return str(error)
        return None

    def _gpu_groups(self) -> Iterator[str]:
        if self.is_from_project:
            self._notes.append("The project names no GPUs that init can read. Check `gpus`.")
        yield "# One wheel per group, and one more that holds them all."
        yield f"gpus:{origin(())}"
        yield from (f"  {name}: [{_GROUPS[name]}]" for name in _groups_of(*self._axes.cudas()))

    def _gpu_lists(self) -> Iterator[str]:
        """The most common list comes first."""
        alike: dict[str, dict[Cuda, str]] = {}
        for cuda in self._axes.cudas():
            usual = GpuList(parse_targets(" ".join(map(_GROUPS.__getitem__, _groups_of(cuda)))), "")
            own = self._gpus.get(cuda, usual)
            alike.setdefault(format_targets(own.targets, ", "), {})[cuda] = own.where
        (gpus, places), *others = sorted(alike.items(), key=lambda item: -len(item[1]))
        yield f"gpus: [{gpus}]{origin(places.values())}"
        if others:
            yield "for-cuda:"
        for gpus, places in others:
            yield f"  {', '.join(map(str, places))}: {{gpus: [{gpus}]}}{origin(places.values())}"

    def _own_gpu_variable(self, settings: Sequence[str]) -> Iterator[str]:
        names, declared = self._scripts.gpu_variables(), self._package.declared.env
        if names and not any(name in text for name in names for text in (*settings, *declared)):
            yield (
                f"The build reads {names[0]}. If that is its list of GPUs, add "
                f'`env: {{{names[0]}: "{{gpus}}"}}` to the package\'s entry.'
            )

    def _exclusions(self) -> Iterator[str]:
        rules, cudas = self._axes.exclusions(), self._axes.cudas()
        for cuda in () if self._gpus else cudas:
            if groups := [name for name in _groups_of(*cudas) if name not in _groups_of(cuda)]:
                rules.append({"cuda": [str(cuda)], "gpus": groups})
        if rules:
            yield from ("", "# What your workflows leave out, or a toolkit cannot build.")
            yield "exclude:"
        for rule in rules:
            pairs = (
                f"{key}: {as_list(each) if each[1:] else each[0]}" for key, each in rule.items()
            )
            yield f"  - {{{', '.join(pairs)}}}"

    def _default(self) -> Sequence[str]:
        if self._package.torch_abi == "unstable":
            return _NO_DEFAULT
        cudas = self._axes.cudas()
        cuda = max((each for each in cudas if each <= DEFAULT_CUDA), default=[*cudas, CPU][0])
        line = f"default: {{cuda: {cuda}, gpus: all}}"
        if self._release.sends_wheels_to_pypi:
            return ["# The variant that goes to PyPI, without a local version.", line]
        return ["# Your workflows send PyPI no such wheel. This line would:", f"# {line}"]

    def _guessed_wheel(self, plan: Plan) -> Iterator[str]:
        if guess := self._scripts.guessed_wheel():
            ours = re.sub(r"^[^-]*-[^-+]*", "NAME-VERSION", plan.variants[0].wheel)
            step = "Keep `label`" if plan.matrix.spec.label else "Set `label` to that line's label"
            yield (
                f"{guess.where}: When pip builds the sdist, this guesses a wheel's name and "
                f"downloads it: {guess.text}. wheelmill's files are named like {ours}, with a "
                "manylinux tag and a label in lower case. So the download would miss and users "
                "would compile, or it would get a wheel that your old workflow left. "
                f"{step}, and change that line to spell the platform tag and the label so."
            )


def _groups_of(*cudas: Cuda) -> list[str]:
    """Those that any of these can build. With only the CPU wheel, the key still needs some."""
    return [
        name
        for name, gpus in _GROUPS.items()
        if not all(
            why_toolkit_cannot_target(c, parse_targets(gpus)) for c in cudas or [DEFAULT_CUDA]
        )
    ]
