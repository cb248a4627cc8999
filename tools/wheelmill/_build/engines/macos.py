"""Build and repair a macOS wheel with cibuildwheel, by the project's own settings for it."""

import json
import shlex
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from packaging.tags import mac_platforms
from packaging.version import Version

from wheelmill._base.environment import FOR_MACOS_BUILDS
from wheelmill._base.errors import StepError
from wheelmill._base.files import EPOCH, write_text
from wheelmill._base.relay import without_logins
from wheelmill._build.compile.backend import Backend, Compiled, importable_torch
from wheelmill._build.compile.jobs import jobs_env
from wheelmill._build.engines import cibw
from wheelmill._payloads import macos_hook
from wheelmill._plan.variant import CompiledVariant
from wheelmill._project.macos import TARGET, MacSettings, read_mac_settings
from wheelmill._targets.label import WheelName
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_index import torch_of
from wheelmill._toolchain.uv import requirements_text

# A project gives its frontend these to build as wheelmill does anyway.
_WITHOUT_ISOLATION = {*cibw.FRONTEND_ARGS, "--no-build-isolation", "-n", "-x", "-nx"}


@dataclass
class MacEngine:
    variant: CompiledVariant
    toolbox: Toolbox

    def __post_init__(self) -> None:
        variant = self.variant
        self._own = read_mac_settings(variant.package, variant.python, variant.platform)
        self.name = f"cibuildwheel {version('cibuildwheel')}"
        if variant.torch:
            self.name += f"-{torch_of(variant, self.toolbox).key}"

    def inputs(self) -> tuple[Pin, ...]:
        return self.toolbox.pins.of(needs.build_requirements(self.variant.package))

    def prepare(self) -> None:
        cibw.note_ignored_variables(self.toolbox.reporter)
        if dropped := [word for word in self._own.frontend_args if word not in _WITHOUT_ISOLATION]:
            text = (
                f"{self.variant.name}: Ignoring {shlex.join(dropped)} under cibuildwheel's "
                "build-frontend. If that is for the backend, move it to config-settings."
            )
            self.toolbox.reporter.note_once(text, text)
        self._torch()

    def compile(self, backend: Backend) -> Compiled:
        torch, system = self._torch(), f"macosx_{self.variant.platform.machine}"
        ours = cibw.cibw_env(FOR_MACOS_BUILDS) | jobs_env(backend) | backend.extra_env
        if self.variant.package.declared.adjusts("fixed-time"):
            ours["SOURCE_DATE_EPOCH"] = str(EPOCH)
        if torch:
            ours["TORCH_INSTALL_PREFIX"] = str(torch / "torch")
            ours["Torch_DIR"] = str(torch / "torch/share/cmake/Torch")
        # cibuildwheel lays the project's own `environment` over these.
        whole = backend.with_package_env(ours) | {TARGET: self._own.target}
        with without_logins(whole | self._options(backend, torch)) as env:
            wheel = cibw.run(backend, system, backend.work / "src", env, backend.show_progress)
        check_target(wheel, self.variant)
        return Compiled(wheel, torch=torch)

    def _torch(self) -> Path | None:
        """Even the stable ABI takes a whole torch here, for the libraries that it links."""
        return importable_torch(self.variant, self.toolbox) if self.variant.torch else None

    def _options(self, backend: Backend, torch: Path | None) -> dict[str, str]:
        """As variables, which outrank the project's file and leave the rest of it in force."""
        from cibuildwheel.frontend import prepare_config_settings
        from cibuildwheel.options import ShlexTableFormat

        own, work = self._own, backend.work
        settings = {**backend.config_settings(), **own.config_settings}
        filled = prepare_config_settings(settings, project=work / "src", package=backend.project)
        locked, request = work / "locked.txt", work / "request.json"
        write_text(locked, requirements_text(self.inputs()))
        asked = {"locked": locked, "torch": torch, "project": backend.project, "settings": filled}
        write_text(request, json.dumps(asked, default=str))
        hook = shlex.join(["python", "-I", macos_hook.__file__, str(request)])
        # The line break ends whatever the project's command ends in, such as a comment.
        before = f"({own.before_build}\n) && {hook}" if own.before_build.strip() else hook
        return {
            "CIBW_BEFORE_BUILD": before,
            "CIBW_BUILD_FRONTEND": f"build; args: {' '.join(cibw.FRONTEND_ARGS)}",
            "CIBW_CONFIG_SETTINGS": ShlexTableFormat().format_table(settings),
            "CIBW_REPAIR_WHEEL_COMMAND": repair_command(own, torch),
            "CIBW_TEST_COMMAND": "",  # the wheel does not yet require its torch
        }


def repair_command(own: MacSettings, torch: Path | None) -> str:
    """Left to itself, delocate would stop for want of torch's libraries, or else copy them."""
    if own.has_own_repair or not torch:
        return own.repair
    # In the command itself, since macOS takes such variables away from any shell that it starts.
    folder = shlex.quote(str(torch / "torch/lib"))
    return f"DYLD_FALLBACK_LIBRARY_PATH={folder} {own.repair} --exclude /torch/lib/"


def check_target(wheel: Path, variant: CompiledVariant) -> None:
    """The plan's tag is written over the wheel's, and so must promise no more than that."""
    assert variant.macos
    target = Version(variant.macos)
    installable = set(mac_platforms((target.major, target.minor), variant.platform.machine))
    if not any(tag.platform in installable for tag in WheelName.parse(wheel.name).tags):
        raise StepError(
            f"The plan has {variant.wheel}, but the build made {wheel.name}, which does not "
            f"install on all those Macs. Set {TARGET} to the macOS that it needs, under "
            "[tool.cibuildwheel.macos.environment], and leave the choice of CPU to cibuildwheel."
        )
