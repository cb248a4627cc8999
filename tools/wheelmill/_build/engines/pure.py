"""Build a wheel that has nothing compiled in it, on any system."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.reporter import Progress
from wheelmill._build.archives import unpack_sdist
from wheelmill._build.backend import prepare_backend, work_folder
from wheelmill._build.engines.protocol import Compiled
from wheelmill._plan.variant import PureVariant
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.workshop import Workshop


@dataclass
class PureEngine:
    variant: PureVariant
    workshop: Workshop
    name: str = "pure"

    def inputs(self) -> tuple[Pin, ...]:
        return self.workshop.pins.of(needs.build_requirements(self.variant.package))

    def prepare(self) -> None:
        prepare_backend(self.variant, self.workshop).venv()

    def compile(self, sdist: Path, output: Path, log: Path, progress: Progress) -> Compiled:
        backend = prepare_backend(self.variant, self.workshop)
        with work_folder(self.workshop, self.variant.name) as work:
            unpack_sdist(sdist, work / "src")
            wheel = backend.build("wheel", work, {}, log, progress)
            return Compiled(Path(shutil.move(wheel, output)))
