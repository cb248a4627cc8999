"""Which engine builds a variant."""

from collections.abc import Sequence
from dataclasses import dataclass

from wheelmill._base.errors import InputError
from wheelmill._build.backend import Backend, build_venv
from wheelmill._build.engines.container import ContainerRunner
from wheelmill._build.engines.linux import HostRunner, LinuxEngine
from wheelmill._build.engines.protocol import Compiled, Engine
from wheelmill._build.engines.windows import WindowsEngine
from wheelmill._plan.variant import PureVariant, Variant
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.workshop import Workshop


@dataclass
class PureEngine:
    """It needs no toolchain, so it runs on any system."""

    variant: PureVariant
    workshop: Workshop
    name: str = "pure"

    def inputs(self) -> tuple[Pin, ...]:
        return self.workshop.pins.of(needs.build_requirements(self.variant.package))

    def prepare(self) -> None:
        build_venv(self.variant, self.workshop)

    def compile(self, backend: Backend) -> Compiled:
        return Compiled(backend.build("wheel"))


def choose_engines(name: str, variants: Sequence[Variant], workshop: Workshop) -> dict[str, Engine]:
    """By planned file name. `name` is the user's choice, which concerns the Linux wheels only."""
    engines: dict[str, Engine] = {}
    for variant in variants:
        if reason := variant.why_not_buildable_on(Platform.host()):
            raise InputError(
                f"Cannot build {variant.wheel} here: {reason}. Build it on {variant.platform}."
            )
        if isinstance(variant, PureVariant):
            engines[variant.wheel] = PureEngine(variant, workshop)
        elif variant.platform.is_linux:
            runner = HostRunner() if name == HostRunner.name else ContainerRunner()
            engines[variant.wheel] = LinuxEngine(variant, workshop, runner)
        else:
            engines[variant.wheel] = WindowsEngine(variant, workshop)
    return engines
