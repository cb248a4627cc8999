"""Which engine builds a variant."""

from collections.abc import Sequence

from wheelmill._base.errors import InputError
from wheelmill._build.backend import Backend
from wheelmill._build.engines.container import ContainerRunner
from wheelmill._build.engines.linux import HostRunner, LinuxEngine
from wheelmill._build.engines.protocol import Engine
from wheelmill._build.engines.pure import PureEngine
from wheelmill._build.engines.windows import WindowsEngine
from wheelmill._plan.variant import PureVariant, Variant
from wheelmill._targets.platform import Platform
from wheelmill._toolchain.workshop import Workshop


def choose_engines(name: str, variants: Sequence[Variant], workshop: Workshop) -> dict[str, Engine]:
    """By planned file name. `name` is the user's choice, which concerns the Linux wheels only."""
    engines: dict[str, Engine] = {}
    first_backends: dict[object, Backend] = {}
    for variant in variants:
        if reason := variant.why_not_buildable_on(Platform.host()):
            raise InputError(
                f"Cannot build {variant.wheel} here: {reason}. Build it on {variant.platform}."
            )
        if isinstance(variant, PureVariant):
            engines[variant.wheel] = PureEngine(variant, workshop)
        elif variant.platform.is_linux:
            runner = HostRunner() if name == HostRunner.name else ContainerRunner()
            engines[variant.wheel] = LinuxEngine(variant, workshop, runner, first_backends)
        else:
            engines[variant.wheel] = WindowsEngine(variant, workshop)
    return engines
