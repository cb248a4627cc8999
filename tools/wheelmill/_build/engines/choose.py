"""Which engine builds a variant."""

from dataclasses import dataclass

from wheelmill._base.errors import InputError
from wheelmill._build.compile.backend import Backend, Compiled, Engine, build_venv
from wheelmill._build.engines.container import ContainerRunner
from wheelmill._build.engines.linux import HostRunner, LinuxEngine
from wheelmill._build.engines.macos import MacEngine
from wheelmill._build.engines.windows import WindowsEngine
from wheelmill._build.sources.as_on_linux import mend_wheel
from wheelmill._build.sources.sdist import project_files
from wheelmill._plan.variant import CompiledVariant, PureVariant, Variant
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox


@dataclass
class PureEngine:
    """For a wheel that the backend compiles nothing into. It needs no toolchain."""

    variant: Variant
    toolbox: Toolbox
    name: str = "pure"

    def inputs(self) -> tuple[Pin, ...]:
        wanted = [needs.build_requirements(self.variant.package)]
        if isinstance(self.variant, CompiledVariant) and self.variant.has_triton:
            wanted.append(needs.triton(self.variant))
        return tuple(pin for need in wanted for pin in self.toolbox.pins.of(need))

    def prepare(self) -> None:
        build_venv(self.variant, self.toolbox)

    def compile(self, backend: Backend) -> Compiled:
        wheel = backend.build("wheel")
        mend_wheel(wheel, project_files(self.variant), backend.work / "tmp")
        return Compiled(wheel)


def choose_engine(name: str, variant: Variant, toolbox: Toolbox) -> Engine:
    """`name` is the user's choice, which concerns the Linux wheels only."""
    if reason := variant.why_not_buildable_on(Platform.host()):
        message = f"Cannot build {variant.wheel} here: {reason}. Build it on {variant.platform}."
        raise InputError("wrong-machine", message)
    if isinstance(variant, PureVariant) or variant.package.is_triton_only:
        return PureEngine(variant, toolbox)
    if variant.platform.is_macos:
        return MacEngine(variant, toolbox)
    if not variant.platform.is_linux:
        return WindowsEngine(variant, toolbox)
    return LinuxEngine(
        variant, toolbox, HostRunner() if name == HostRunner.name else ContainerRunner()
    )
