"""The native engine's build, run by cibuildwheel in a manylinux container.

The toolchain is mounted read-only, and every path is as it is outside. So one set of compiler
flags serves both engines, and they make the same bytes.
"""

import os
import shutil
from pathlib import Path

from packaging.version import Version

from wheelmill._base.errors import InputError, StepError
from wheelmill._base.files import digest
from wheelmill._base.reporter import Progress
from wheelmill._build.backend import Backend, show_progress
from wheelmill._build.engines import cibw, hooks
from wheelmill._build.engines.linux import NativeEngine
from wheelmill._build.engines.oci import SETTING, find_containers
from wheelmill._build.sccache import CacheCounts
from wheelmill._plan.variant import Variant
from wheelmill._targets.platform import host_platform
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.workshop import Workshop, linux_host

_MOUNTED_AREAS = ("toolchains", "torch-sdk", "envs")
# These name files of the host's. The image has its own certificates.
_HOST_FILES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "_CA_BUNDLE")
_OPTIONS = {
    "before-build": "python -I /project/hooks.py enter",
    "repair-wheel-command": "python -I /project/hooks.py leave && mv {wheel} {dest_dir}",
}


class ContainerEngine(NativeEngine):
    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        self.name = cibw.engine_name()

    def inputs(self, variant: Variant) -> tuple[Pin, ...]:
        if not (host := host_platform()) or not host.is_linux:
            raise InputError(
                f"{variant.wheel} needs a Linux machine, as its toolchain is installed outside "
                "the container and mounted. Build it on Linux."
            )
        find_containers()
        return super().inputs(variant)

    def prepare(self, variant: Variant) -> None:
        find_containers().check_running()
        cibw.note_ignored_variables(self._workshop.reporter)
        super().prepare(variant)

    def _run_backend(
        self,
        backend: Backend,
        work: Path,
        env: dict[str, str],
        cacher: Path | None,
        log: Path,
        progress: Progress,
    ) -> tuple[Path, CacheCounts | None]:
        variant, reporter, containers = backend.variant, self._workshop.reporter, find_containers()
        # The image is always of this machine's CPU type: for another, the toolchain cross-builds.
        machine = linux_host().machine
        arguments, private = self._create_arguments(backend, work, env, cacher, log)
        shutil.copy(hooks.__file__, work)
        counts = None

        def on_line(line: str) -> None:
            nonlocal counts
            show_progress(line, progress)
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

    def _create_arguments(
        self, backend: Backend, work: Path, env: dict[str, str], cacher: Path | None, log: Path
    ) -> tuple[list[str], dict[str, str]]:
        """The container's arguments, and the variables that they pass on by name alone.

        cibuildwheel prints its arguments, so anything that may hold a password goes by name.
        """
        venv = backend.venv_for("wheel", work, env, log)
        inside = backend.env(work, venv, env)
        inside = {name: text for name, text in inside.items() if not name.endswith(_HOST_FILES)}
        imports = (venv.site_packages, *venv.layers, inside.get("PYTHONPATH"))
        inside["PYTHONPATH"] = os.pathsep.join(str(path) for path in imports if path)
        inside["PATH"] += ":/usr/local/bin"
        inside[hooks.WORK] = str(work)
        private = {n: inside.pop(n) for n in list(inside) if n.lower().endswith("_proxy")}
        areas = filter(Path.is_dir, map(self._workshop.cache.area, _MOUNTED_AREAS))
        mounts = [f"{area}:{area}:ro,z" for area in areas]
        if cacher:
            # Apart from the native engine's folder, as Docker writes into it as root.
            private |= self._sccache_store(f"{backend.variant.package.name}.container")
            store = Path(private.pop("SCCACHE_DIR"))
            store.mkdir(mode=0o700, parents=True, exist_ok=True)
            mounts.append(f"{store}:{hooks.STORE}:z")
            inside |= {hooks.SCCACHE: str(cacher), **hooks.SCCACHE_ENV}
        arguments = [f"--volume={mount}" for mount in mounts]
        arguments += [f"--env={name}" for name in private]
        return arguments + [f"--env={name}={text}" for name, text in inside.items()], private


def _image_option(glibc: str, machine: str) -> dict[str, str]:
    """The toolchain sets the glibc floor. The image only has to run what that compiles."""
    needs_newer = Version(glibc) > Version("2.28")
    return {f"manylinux-{machine}-image": "manylinux_2_34"} if needs_newer else {}
