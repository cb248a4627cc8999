"""The wheels that a project builds today, by its workflows and cibuildwheel's settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from wheelmill._base.errors import InputError, listing
from wheelmill._base.git import git_output
from wheelmill._init.build_scripts import BuildScripts, GpuList, gpu_lists, with_placeholders
from wheelmill._init.cibuildwheel_settings import Cibuildwheel, read_cibuildwheel
from wheelmill._init.shell import UNKNOWN, Command, Found, Shell
from wheelmill._init.workflows import PAGES, Run, Workflow
from wheelmill._targets.cuda import CPU
from wheelmill._targets.platform import (
    LINUX_AARCH64,
    LINUX_X86_64,
    MACOS_ARM64,
    MACOS_X86_64,
    WINDOWS,
    Platform,
)

_CIBUILDWHEEL = re.compile(r"^(?!.*\b(install|echo)\b).*(?<![\w.])cibuildwheel(?![\w.])")
_MAKES_A_WHEEL = re.compile(
    r"^(?!echo)(.*\bbdist_wheel(?!\w)|.*\bpip3? wheel\b|.*\bmaturin build"
    r"|.*(-m (-- )?build|pyproject-build|uv build|pipx run build)\b"
    r"(?:(?!.* (--sdist|-s)\b)|(?=.* (--wheel|-w)\b)))"
)
_OTHER_DEVICES = re.compile(
    r"(?i)(?<![a-z])(rocm|hip|xpu|oneapi|sycl|metal|vulkan|pyodide|npu)(?![a-z])"
)
_VERSION = r"(\d+\.\d+(?:\.\d+)?(?:\.dev\d+)?)"
# Where a job's matrix does not say: the commands, images and inputs that do.
_CUDA_IN_COMMANDS = (
    r"(?i)(?:cuda(?:-toolkit\S* .*\bcuda=|:|_version=|(?<=[:-]cuda)-?))(\d\d\.\d)\b",
    r"\bcuda-(?:nvcc|toolkit|compiler|minimal-build)-(\d\d-\d)\b",
    r"(?i)pip3? install .*\btorch\b.*/whl/(cu\d{3})\b",
)
_GLIBC_IN_COMMANDS = (r"^\S*manylinux_?(2014|2_\d\d)",)
_TORCH_IN_COMMANDS = (rf"install .*\btorch=={_VERSION}",)
_PYTHON_IN_COMMANDS = (r"setup-\S+ .*\bpython-version=(3\.\d+t?)",)
_LABEL = re.compile(r"\+((?=[a-z])[a-zA-Z0-9.]*(?:cu(?:da)?\d|cpu)[a-zA-Z0-9.]*)(?![\w\0])")
_FOR_ANY_BACKEND = re.compile(r"CMAKE_ARGS|SKBUILD_\w+|NVCC_(APPEND|PREPEND)_FLAGS|(C|CXX|LD)FLAGS")
# wheelmill's toolchain, GPU list and job budget take their place.
_SUPPLIED = re.compile(
    r"\w*(PATH|_HOME|_ROOT|_DIR|JOBS|THREADS|WORKERS|PARALLEL_LEVEL|LAUNCHER)|CC|CXX|CUDA(HOST)?CXX"
    r"|TORCH_CUDA_ARCH_LIST|CUDAARCHS|FORCE_CUDA|CMAKE_GENERATOR|(S?CCACHE|RUNNER|GITHUB)_\w+|PWD"
)


# Of a package's entry, such as ("env", "USE_CUDA").
Key = tuple[str, str]


@dataclass(frozen=True)
class Build:
    """One wheel. What is None, the project does not say."""

    platform: Platform
    where: str
    cuda: Found | None = None
    python: Found | None = None
    torch: Found | None = None
    gpus: Sequence[GpuList] = ()
    label: Found | None = None
    glibc: Found | None = None
    settings: Mapping[Key, tuple[Found, ...]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # on what could not be read of it


class Builds:
    def __init__(self, scripts: BuildScripts, path: str, workflows: Sequence[Workflow]) -> None:
        self._scripts, self._repository, self._path = scripts, scripts.repository, path
        self._others: dict[str, str] = {}  # wheels that wheelmill cannot make, and their jobs
        # Their wheels have no CUDA, and so add only a platform to the matrix.
        self.macs: dict[Platform, str] = {}
        self.notes: list[str] = []
        found = [(workflow, self._runs_that_build(workflow)) for workflow in workflows]
        found = [(workflow, runs) for workflow, runs in found if runs]
        # Those that only test build wheels too.
        found = [each for each in found if each[0].places.keys() - {PAGES}] or found
        made = [(workflow, self._of_runs(runs)) for workflow, runs in found]
        if any(build.cuda for _, builds in made for build in builds):
            if jobs := dict.fromkeys(b.where for _, builds in made for b in builds if not b.cuda):
                self.notes.append(
                    f"The jobs at {listing(jobs)} build with no CUDA version that init can tell, "
                    "and are left out. For such wheels, add `cpu` to `cuda`, or see `pure-env` or "
                    "`release.extra-wheels`."
                )
            made = [(workflow, [b for b in builds if b.cuda]) for workflow, builds in made]
        self.workflows = [workflow for workflow, builds in made if builds]
        self.all = [build for _, builds in made for build in builds] or self._without_workflows()
        if not self.workflows:
            self.notes += (
                f"{workflow.path} publishes, but init found no job in it that builds this "
                "package's wheels. Compare the matrix with what you release."
                for workflow in workflows
                if workflow.places.keys() - {PAGES}
            )
        if self._others:
            kinds = listing((f"{kind} ({where})" for kind, where in self._others.items()), 8)
            self.notes.append(
                f"wheelmill does not build the wheels for {kinds}. Keep those jobs, and name "
                "their files under `release.extra-wheels`, so that they join the release."
            )

    def _runs_that_build(self, workflow: Workflow) -> list[Run]:
        """With the jobs that compile what a later one only packs."""
        runs = [run for run in workflow.runs if self._wheel_command(run)]
        packing = [run for run in runs if not _cuda(run)]
        needed = {job for run in packing for job in run.needs}
        compiling = [run for run in workflow.runs if run.job in needed and run not in runs]
        cudas = {found.text for found in map(_cuda, compiling) if found}
        if len(cudas) > 1:
            self.notes.append(
                f"{packing[0].where}: This job packs what other jobs built for {len(cudas)} CUDA "
                "versions. wheelmill makes a wheel for each version, with the package's own "
                "build backend, so give it the flags of those jobs under `env`."
            )
        if not cudas:
            return runs
        packers = {run.job for run in packing if run.needs}
        return [run for run in runs if run.job not in packers] + compiling

    def _wheel_command(self, run: Run) -> Command | None:
        patterns = (_CIBUILDWHEEL, _MAKES_A_WHEEL)
        matching = (c for pattern in patterns for c in run.commands if pattern.search(c.text))
        return next((command for command in matching if self._is_ours(run, command)), None)

    def _is_ours(self, run: Run, command: Command) -> bool:
        """A repository may hold several projects."""
        named = command.text.replace("package-dir=", " ").split()[1:]
        changes = (each for each in run.commands if each.variables is command.variables)
        named += [each.text[3:] for each in changes if each.text.startswith("cd ")]
        named += [command.variables["PWD"].text] if "PWD" in command.variables else []
        folders = {PurePosixPath(name).as_posix() for name in named} - {"."}
        projects = [folder for folder in folders if self._is_project(folder)]
        return (
            self._path in projects if projects else self._path == "." or not self._is_project(".")
        )

    def _is_project(self, folder: str) -> bool:
        names = ("pyproject.toml", "setup.py")
        return any(self._repository.read(f"{folder}/{name}") is not None for name in names)

    def _of_runs(self, runs: Sequence[Run]) -> list[Build]:
        return [build for run in runs for build in self._of_run(run)]

    def _of_run(self, run: Run) -> Iterator[Build]:
        command, cuda, platform = self._wheel_command(run), _cuda(run), _platform(run)
        named = [
            run.job,
            run.where,
            *(f"{key}={v.text}" for key, v in run.values.items() if v.text),
        ]
        device = None if cuda else _OTHER_DEVICES.search(" ".join(named))
        if device or isinstance(platform, str):
            self._others.setdefault(device[0].lower() if device else str(platform), run.where)
            return
        if platform.is_macos:
            self._add_macs(run, command, platform)
            return

        build = Build(
            platform,
            run.where,
            cuda,
            _value(run, r"^(?!.*torch).*(\bpy|_py)", r"(?:cp|py)?(3\.?\d\d?t?)(?:\.\d+|-.*)?")
            or _in_commands(run, _PYTHON_IN_COMMANDS),
            _value(run, "torch", rf"{_VERSION}(?:\+\w+)?") or _in_commands(run, _TORCH_IN_COMMANDS),
            gpu_lists(
                [*(_command(f"{k}={v.text}", v) for k, v in run.values.items()), *run.commands]
            ),
            _label(run.commands),
            _in_commands(run, _GLIBC_IN_COMMANDS),
            notes=(*run.caveats, *_unread_gpus(run)),
        )
        if command and _CIBUILDWHEEL.search(command.text):
            file = re.search(r"config-file[= ](\S+)", command.text)
            yield from self._by_cibuildwheel(build, command.variables, file[1] if file else None)
        elif command:
            if not command.typed:
                self.notes.append(
                    f"{command.where}: This step is no shell script, so init read only its GPU "
                    "lists. Put the variables that it sets for the build under `env`."
                )
            variables = {k: v for k, v in command.variables.items() if self._is_read(k)}
            flags = re.findall(r" (?:-C ?|--config-settings?[= ])([^\s=]+)=(\S*)", command.text)
            given = [(name, Found(text, command.where)) for name, text in flags]
            yield replace(build, settings=_settings(list(variables.items()), given, cuda))
        else:
            yield build

    def _add_macs(self, run: Run, command: Command | None, host: Platform) -> None:
        variables = command.variables if command else {}
        tool = read_cibuildwheel(self._repository, self._path, variables)
        is_its = command and _CIBUILDWHEEL.search(command.text)
        for mac in tool.platforms(host) if is_its and isinstance(tool, Cibuildwheel) else [host]:
            if isinstance(mac, str):
                self._others.setdefault(mac, run.where)
            else:
                self.macs.setdefault(mac, run.where)

    def _is_read(self, variable: str) -> bool:
        is_usual = bool(_FOR_ANY_BACKEND.fullmatch(variable))
        return is_usual or (variable.isidentifier() and self._scripts.reads(variable))

    def _by_cibuildwheel(
        self, build: Build, variables: Mapping[str, Found], file: str | None
    ) -> Iterator[Build]:
        tool = read_cibuildwheel(self._repository, self._path, variables, file)
        if isinstance(tool, str):
            self.notes.append(tool)
            tool = Cibuildwheel("", "", {}, variables)
        for platform in tool.platforms(build.platform):
            if isinstance(platform, str):
                self._others.setdefault(platform, build.where)
                continue
            passed = tool.get("environment-pass", platform)
            names = variables if not platform.is_linux else passed.words if passed else ()
            env = [(n, variables[n]) for n in names if n in variables and self._is_read(n)]
            env += tool.pairs("environment", platform)
            given = tool.pairs("config-settings", platform)
            settings = _settings(env, given, build.cuda)
            if requires := tool.get("test-requires", platform):
                settings["test", "requires"] = tuple(
                    Found(w, requires.where) for w in requires.words
                )
            image = tool.get(f"manylinux-{platform.machine}-image", platform)
            shown = [_command(str(image.value), image.where)] if image else []
            shown += [_command(f"{name}={found.text}", found) for name, found in (*env, *given)]
            shown += tool.commands(self._repository, platform)
            own = Run("", "", "", {}, tuple(shown), (), ())
            each = replace(
                build,
                platform=platform,
                cuda=build.cuda or _cuda(own),
                gpus=gpu_lists(shown) or build.gpus,
                glibc=_in_commands(own, _GLIBC_IN_COMMANDS),
                notes=(*build.notes, *tool.notes(platform)),
                settings=settings,
            )
            pythons = tool.pythons(platform)
            if pythons is None and not build.python:
                self.notes.append(f"{build.where}: init cannot tell which Pythons this job builds.")
            # Without a selection, the job's own Python only runs cibuildwheel.
            yield from [each] if pythons is None else (replace(each, python=p) for p in pythons)

    def _without_workflows(self) -> list[Build]:
        tool = read_cibuildwheel(self._repository, self._path, {})
        if isinstance(tool, Cibuildwheel) and not tool.options:
            return []
        where = tool.file if isinstance(tool, Cibuildwheel) else ""
        builds = list(self._by_cibuildwheel(Build(LINUX_X86_64, where), {}, None))
        return builds if where else []

    def gpus_of_other_scripts(self) -> list[GpuList]:
        """Some projects release from their own machines, with scripts that no workflow calls."""
        names = (git_output(self._repository.root, "ls-files", "*.sh", "*.bash") or "").splitlines()
        shell = Shell(self._repository, {})
        for name in names:
            if re.search("wheel|packag|release", name) and not re.search(
                "party|vendor|extern", name
            ):
                try:
                    shell.read(self._repository.read(name) or "", name, runs=None)
                except (InputError, RecursionError):
                    break
        return gpu_lists(shell.commands)


def _command(text: str, origin: Found | str) -> Command:
    return Command(text, origin if isinstance(origin, str) else origin.where, "", True, {})


def _settings(
    env: Sequence[tuple[str, Found]], given: Sequence[tuple[str, Found]], cuda: Found | None
) -> dict[Key, tuple[Found, ...]]:
    def own(name: str, found: Found) -> Found:
        if cuda and cuda.text != CPU and f"{found.text}.".startswith(f"{cuda.text}."):
            return Found("{cuda}", found.where)
        # A value that takes in other variables is the shell's to work out.
        text = re.sub(r"\$[\w{(]", UNKNOWN, with_placeholders(f"{name}={found.text}"))
        return Found(text[len(name) + 1 :], found.where)

    settings = {("env", n): (own(n, found),) for n, found in env if not _SUPPLIED.fullmatch(n)}
    listed: dict[Key, tuple[Found, ...]] = {}
    for name, found in given:
        listed["config-settings", name] = (
            *listed.get(("config-settings", name), ()),
            own(name, found),
        )
    return {**settings, **listed}


def _unread_gpus(run: Run) -> Iterator[str]:
    for command in run.commands:
        if re.match(f"(TORCH_CUDA_ARCH_LIST|CUDAARCHS)=.*({UNKNOWN}|[A-Za-z]{{4}})", command.text):
            yield f"{command.where}: init cannot tell which GPUs this names. Check `gpus`."


def _platform(run: Run) -> Platform | str:
    """Text stands for one that wheelmill does not build."""
    archs = (found.text for key, found in run.values.items() if re.search("arch$|platform", key))
    is_arm = re.search(r"(?i)\barm|aarch64|sbsa", " ".join((run.runner, *archs)))
    if "mac" in run.runner.lower():
        # GitHub's Intel Macs are the large ones, and all those up to macOS 13.
        is_intel = re.search(r"(?i)intel|x86|x64|-large|macos-1[0-3](?!-xlarge)", run.runner)
        return MACOS_X86_64 if is_intel else MACOS_ARM64
    if "win" in run.runner.lower():
        return "Windows on Arm" if is_arm else WINDOWS
    return LINUX_AARCH64 if is_arm else LINUX_X86_64


def _cuda(run: Run) -> Found | None:
    if any(re.fullmatch(r"(?i)rocm.*|hip|xpu", found.text) for found in run.values.values()):
        return None
    found = (
        _value(run, "cuda|toolkit|^ctk|^cu_?ver", r"(\d\d\.\d|1\d\d)(?:\.\d+)?")
        or _value(run, "", rf"(?i)cu(?:da)?-?(\d\d\.\d|1\d\d)(?:\.\d+)?|{CPU}")
        or _in_commands(run, _CUDA_IN_COMMANDS)
    )
    if not found:
        return None
    return replace(found, text=re.sub(r"^(?:cu)?(\d\d)-?(\d)$", r"\1.\2", found.text.lower()))


def _value(run: Run, key_pattern: str, value_pattern: str) -> Found | None:
    for key, found in run.values.items():
        is_named = re.search(key_pattern, key.lower()) and not re.search("test|arch", key.lower())
        if is_named and (match := re.fullmatch(value_pattern, found.text)):
            return Found(match[1] or match[0], found.where)
    return None


def _in_commands(run: Run, patterns: Sequence[str]) -> Found | None:
    for pattern in patterns:
        found = [(match[1], c) for c in run.commands if (match := re.search(pattern, c.text))]
        # Branches that may not be taken count where they agree.
        is_one = len({text for text, _ in found}) == 1
        for text, command in found:
            if command.is_sure or is_one:
                return Found(text, command.where)
    return None


def _label(commands: Sequence[Command]) -> Found | None:
    """What a script puts after a plus in the version or the file's name, but for torch's own."""
    for command in commands:
        is_of_torch = re.search(r"\binstall\b|torch(vision|audio)?(==|-)\d|://", command.text)
        texts = () if is_of_torch else (command.text, command.with_plain_variables())
        if match := next(filter(None, map(_LABEL.search, texts)), None):
            return Found(match[1].lower(), command.where)
    unread = (each for each in commands if re.search(r"(?i)\$\{?\w*version\w*\}?\+", each.typed))
    return next((Found(UNKNOWN, command.where) for command in unread), None)
