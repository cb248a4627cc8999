"""A Linux build, run by cibuildwheel in a manylinux container.

The toolchain is mounted read-only, and every path is as it is outside. So the compiler
flags are those of a build on the host, and it makes the same bytes.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from wheelmill._base.calls import Reporter
from wheelmill._base.environment import FOR_CONTAINER_PROGRAMS
from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest
from wheelmill._base.process import run
from wheelmill._build.compile.backend import Backend, Compiled
from wheelmill._build.compile.sccache import CacheCounts
from wheelmill._build.compile.shares import exchanged
from wheelmill._build.engines import cibw
from wheelmill._payloads import container_hook
from wheelmill._plan.variant import CompiledVariant
from wheelmill._toolchain.toolbox import linux_host

_MOUNTED_AREAS = ("toolchains", "torch-sdk", "envs")
# These name files of the host's. The image has its own certificates.
_HOST_FILES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "_CA_BUNDLE")
_HOOK = f"python -I /project/{Path(container_hook.__file__).name}"
_OPTIONS = {
    "before-build": f"{_HOOK} enter",
    "repair-wheel-command": f"{_HOOK} leave && mv {{wheel}} {{dest_dir}}",
}
SETTING = "CIBW_CONTAINER_ENGINE"
_PROGRAMS = ("docker", "podman")
_CHOICE = re.compile(rf"\s*(?:name:\s*)?({'|'.join(_PROGRAMS)})\s*(?:;|$)")


class ContainerRunner:
    def __init__(self) -> None:
        self.name = cibw.engine_name()
        self._containers = find_containers()

    def prepare(self, reporter: Reporter) -> None:
        self._containers.check_running()
        cibw.note_ignored_variables(reporter)

    def run(self, variant: CompiledVariant, backend: Backend, cacher: Path | None) -> Compiled:
        # Apart from the host's folder, as Docker writes into it as root.
        store = backend.toolbox.sccache_store(f"{variant.name}.container") if cacher else {}
        with exchanged(store, variant, backend) as store:
            return self._run(variant, backend, cacher, store)

    def _run(
        self, variant: CompiledVariant, backend: Backend, cacher: Path | None, store: dict[str, str]
    ) -> Compiled:
        reporter, containers = backend.toolbox.reporter, self._containers
        # The image is always of this machine's CPU type: for another, the toolchain cross-builds.
        machine = str(linux_host().machine)
        arguments, private = _create_arguments(backend, cacher, store.pop("SCCACHE_DIR", ""))
        shutil.copy(container_hook.__file__, backend.work)
        options, counts = dict(_OPTIONS), None
        # The toolchain sets the glibc floor. The image only has to run what that compiles.
        if Version(variant.glibc) > Version("2.28"):
            options[f"manylinux-{machine}-image"] = "manylinux_2_34"

        def on_line(line: str) -> None:
            nonlocal counts
            backend.show_progress(line)
            if line.startswith(container_hook.STATS):
                counts = CacheCounts.from_stats(line.removeprefix(container_hook.STATS))
            elif line.startswith(container_hook.JOURNAL):
                backend.journal.add_line(line.removeprefix(container_hook.JOURNAL))
            elif line.startswith(container_hook.NOTE):
                reporter.note(line.removeprefix(container_hook.NOTE))

        with (
            containers.removed_after(digest(backend.work), reporter) as marks,
            _handed_to_hook(store, backend.work),
        ):
            env = cibw.cibw_env(FOR_CONTAINER_PROGRAMS) | private
            env[SETTING] = containers.setting_with(marks + arguments)
            try:
                wheel = cibw.build_wheel(backend, f"manylinux_{machine}", options, env, on_line)
            except StepError as error:
                if container_hook.ENTERED in backend.log.read_text(encoding="utf-8"):
                    raise
                raise StepError(
                    f"{error}\nThe build did not start. Check that {containers.program} can run "
                    f"the image, or name another in CIBW_MANYLINUX_{machine.upper()}_IMAGE."
                ) from None
        return Compiled(wheel, counts)


@contextmanager
def _handed_to_hook(store: dict[str, str], work: Path) -> Iterator[None]:
    """In a file, which the hook deletes before the build. A variable would stay in its sight."""
    path = work / container_hook.STORE_SETTINGS
    try:
        path.touch(mode=0o600)
        path.write_text(json.dumps(store), encoding="utf-8")
        yield
    finally:
        path.unlink(missing_ok=True)


def _create_arguments(
    backend: Backend, cacher: Path | None, store: str
) -> tuple[list[str], dict[str, str]]:
    """The container's arguments, and the variables that they pass on by name alone.

    cibuildwheel prints its arguments, so anything that may hold a password goes by name.
    """
    venv, toolbox = backend.venv_for("wheel"), backend.toolbox
    env = backend.env(venv, is_on_host=False)
    inside = {n: text for n, text in env.items() if not n.endswith(_HOST_FILES)}
    imports = (venv.site_packages, *venv.layers, inside.get("PYTHONPATH"))
    inside["PYTHONPATH"] = os.pathsep.join(str(path) for path in imports if path)
    inside["PATH"] += ":/usr/local/bin"
    inside[container_hook.WORK] = str(backend.work)
    passed = backend.setup.package.declared.passed_env()
    private = {
        n: t for n, t in inside.items() if n.lower().endswith("_proxy") or passed.get(n) == t
    }
    inside = {name: text for name, text in inside.items() if name not in private}
    areas = filter(Path.is_dir, map(toolbox.cache.area, _MOUNTED_AREAS))
    mounts = [f"{area}:{area}:ro,z" for area in areas]
    if cacher:
        Path(store).mkdir(mode=0o700, parents=True, exist_ok=True)
        mounts.append(f"{store}:{container_hook.STORE}:z")
        inside |= {container_hook.SCCACHE: str(cacher), **container_hook.SCCACHE_ENV}
    arguments = [f"--volume={mount}" for mount in mounts]
    arguments += [f"--env={name}" for name in private]
    return arguments + [f"--env={name}={text}" for name, text in inside.items()], private


@dataclass(frozen=True)
class Containers:
    program: str
    setting: str  # in cibuildwheel's syntax, with the user's own arguments

    def check_running(self) -> None:
        try:
            run([self.program, "version"], what=f"Reaching {self.program}")
        except StepError as error:
            advice = f"Start it, choose the other with {SETTING}, or use `--engine native`."
            raise StepError(f"{error}\n{advice}") from None

    def setting_with(self, arguments: Sequence[str]) -> str:
        # cibuildwheel joins repeated fields, but only those that are spelled alike.
        field = "create-args" if "create-args" in self.setting else "create_args"
        return f"{self.setting}; {field}: {shlex.join(arguments)}; disable_host_mount: true"

    @contextlib.contextmanager
    def removed_after(self, name: str, reporter: Reporter) -> Iterator[list[str]]:
        """Yield the arguments that mark a container as ours.

        The last two make it end by itself, should wheelmill be killed with no time to tidy up.
        """
        label = f"wheelmill.build={name}"
        try:
            self._remove(label, reporter)
            yield [f"--label={label}", "--stop-signal=SIGKILL", "--rm"]
        finally:
            self._remove(label, reporter)

    def _remove(self, label: str, reporter: Reporter) -> None:
        listing = [self.program, "ps", "--all", "--quiet", "--filter", f"label={label}"]
        try:
            output = run(listing, what="Listing containers")
            if found := re.findall(r"^[0-9a-f]{12,}$", output, re.MULTILINE):
                run([self.program, "rm", "--force", "--volumes", *found], what="Removing them")
        except StepError as error:
            reporter.note(f"A container may be left; `{shlex.join(listing)}` shows it. {error}")


def find_containers() -> Containers:
    setting = os.environ.get(SETTING, "").strip(" ;")
    setting = setting or next(filter(shutil.which, _PROGRAMS), _PROGRAMS[0])
    if not (choice := _CHOICE.match(setting)):
        message = f"{SETTING} must start with docker or podman. Correct it, or unset it."
        raise InputError("bad-setting", message)
    if not shutil.which(choice[1]):
        raise InputError(
            "no-toolchain",
            f"The cibuildwheel engine needs Docker or podman, and {choice[1]} is not on PATH. "
            "Install it, or use `--engine native`, which needs neither.",
        )
    return Containers(choice[1], setting)
