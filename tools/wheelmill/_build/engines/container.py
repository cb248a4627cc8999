"""A Linux build, run by cibuildwheel in a manylinux container.

The toolchain is mounted read-only, and every path is as it is outside. So the compiler
flags are those of a build on the host, and it makes the same bytes.
"""

import os
import shutil
from pathlib import Path

from packaging.version import Version

from wheelmill._base.errors import StepError
from wheelmill._base.files import digest
from wheelmill._base.reporter import Reporter
from wheelmill._build.backend import show_progress
from wheelmill._build.engines import cibw, hooks
from wheelmill._build.engines.linux import Compilation
from wheelmill._build.engines.oci import SETTING, find_containers
from wheelmill._build.sccache import CacheCounts
from wheelmill._toolchain.workshop import linux_host

_MOUNTED_AREAS = ("toolchains", "torch-sdk", "envs")
# These name files of the host's. The image has its own certificates.
_HOST_FILES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "_CA_BUNDLE")
_OPTIONS = {
    "before-build": "python -I /project/hooks.py enter",
    "repair-wheel-command": "python -I /project/hooks.py leave && mv {wheel} {dest_dir}",
}


class ContainerRunner:
    def __init__(self) -> None:
        self.name = cibw.engine_name()
        self._containers = find_containers()

    def prepare(self, reporter: Reporter) -> None:
        self._containers.check_running()
        cibw.note_ignored_variables(reporter)

    def run(self, job: Compilation) -> tuple[Path, CacheCounts | None]:
        variant, work, log = job.variant, job.work, job.log
        reporter, containers = job.backend.workshop.reporter, self._containers
        # The image is always of this machine's CPU type: for another, the toolchain cross-builds.
        machine = str(linux_host().machine)
        arguments, private = self._create_arguments(job)
        shutil.copy(hooks.__file__, work)
        counts = None

        def on_line(line: str) -> None:
            nonlocal counts
            show_progress(line, job.progress)
            if line.startswith(hooks.STATS):
                counts = CacheCounts.from_stats(line.removeprefix(hooks.STATS))
            elif line.startswith(hooks.NOTE):
                reporter.note(line.removeprefix(hooks.NOTE))

        with containers.removed_after(digest(work), reporter) as marks:
            setting = {SETTING: containers.setting_with([*marks, *arguments])}
            try:
                wheel = cibw.build_wheel(
                    work,
                    variant.python,
                    f"manylinux_{machine}",
                    _OPTIONS | _image_option(variant.glibc, machine),
                    env=cibw.cibw_env() | private | setting,
                    log=log,
                    on_line=on_line,
                )
            except StepError as error:
                if hooks.ENTERED in log.read_text(encoding="utf-8"):
                    raise
                raise StepError(
                    f"{error}\nThe build did not start. Check that {containers.program} can run "
                    f"the image, or name another in CIBW_MANYLINUX_{machine.upper()}_IMAGE."
                ) from None
        return wheel, counts

    def _create_arguments(self, job: Compilation) -> tuple[list[str], dict[str, str]]:
        """The container's arguments, and the variables that they pass on by name alone.

        cibuildwheel prints its arguments, so anything that may hold a password goes by name.
        """
        backend, work, workshop = job.backend, job.work, job.backend.workshop
        venv = backend.venv_for("wheel", work, job.env, job.log)
        inside = backend.env(work, venv, job.env)
        inside = {name: text for name, text in inside.items() if not name.endswith(_HOST_FILES)}
        imports = (venv.site_packages, *venv.layers, inside.get("PYTHONPATH"))
        inside["PYTHONPATH"] = os.pathsep.join(str(path) for path in imports if path)
        inside["PATH"] += ":/usr/local/bin"
        inside[hooks.WORK] = str(work)
        private = {n: inside.pop(n) for n in list(inside) if n.lower().endswith("_proxy")}
        areas = filter(Path.is_dir, map(workshop.cache.area, _MOUNTED_AREAS))
        mounts = [f"{area}:{area}:ro,z" for area in areas]
        if job.sccache:
            # Apart from the host's folder, as Docker writes into it as root.
            private |= workshop.sccache_store(f"{job.variant.name}.container")
            store = Path(private.pop("SCCACHE_DIR"))
            store.mkdir(mode=0o700, parents=True, exist_ok=True)
            mounts.append(f"{store}:{hooks.STORE}:z")
            inside |= {hooks.SCCACHE: str(job.sccache), **hooks.SCCACHE_ENV}
        arguments = [f"--volume={mount}" for mount in mounts]
        arguments += [f"--env={name}" for name in private]
        return arguments + [f"--env={name}={text}" for name, text in inside.items()], private


def _image_option(glibc: str, machine: str) -> dict[str, str]:
    """The toolchain sets the glibc floor. The image only has to run what that compiles."""
    needs_newer = Version(glibc) > Version("2.28")
    return {f"manylinux-{machine}-image": "manylinux_2_34"} if needs_newer else {}
