"""Which engine builds a variant."""

from collections.abc import Callable, Sequence

from wheelmill._build.engines.container import ContainerEngine
from wheelmill._build.engines.linux import NativeEngine
from wheelmill._build.engines.protocol import Engine
from wheelmill._build.engines.windows import WindowsEngine
from wheelmill._plan.variant import Variant
from wheelmill._toolchain.workshop import Workshop


def choose_engines(name: str, variants: Sequence[Variant], workshop: Workshop) -> dict[str, Engine]:
    """By planned file name. Variants share an engine, and so what it learns from the first."""
    kinds = {variant.wheel: _kind_of(name, variant) for variant in variants}
    engines = {kind: kind(workshop) for kind in dict.fromkeys(kinds.values())}
    return {wheel: engines[kind] for wheel, kind in kinds.items()}


def _kind_of(name: str, variant: Variant) -> Callable[[Workshop], Engine]:
    if variant.platform and not variant.platform.is_linux:
        return WindowsEngine
    # cibuildwheel refuses to make a wheel that has nothing compiled in it.
    if name == NativeEngine.name or not variant.platform:
        return NativeEngine
    return ContainerEngine
