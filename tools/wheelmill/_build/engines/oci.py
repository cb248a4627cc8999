"""Docker or podman: which one to use, and that none of our containers outlives its build."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.process import run
from wheelmill._base.reporter import Reporter

SETTING = "CIBW_CONTAINER_ENGINE"
_PROGRAMS = ("docker", "podman")
_CHOICE = re.compile(rf"\s*(?:name:\s*)?({'|'.join(_PROGRAMS)})\s*(?:;|$)")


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
        raise InputError(f"{SETTING} must start with docker or podman. Correct it, or unset it.")
    if not shutil.which(choice[1]):
        raise InputError(
            f"The cibuildwheel engine needs Docker or podman, and {choice[1]} is not on PATH. "
            "Install it, or use `--engine native`, which needs neither."
        )
    return Containers(choice[1], setting)
