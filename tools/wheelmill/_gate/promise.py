"""What a wheel is held to."""

from dataclasses import dataclass
from pathlib import Path

from wheelmill._targets.gpus import Arch, Target
from wheelmill._targets.rules import CudaVersion, cuda_version, gpus_named
from wheelmill._wheel.facts import Facts
from wheelmill._wheel.record import GpuException


@dataclass(frozen=True)
class Promise:
    """What the caller knows. The wheel's record, name and metadata fill in each None."""

    targets: tuple[Target, ...] | None = None  # () for a pure wheel
    cuda: str | None = None
    gpu_exceptions: tuple[GpuException, ...] = ()
    size_budget: int | None = None
    source: Path | None = None
    stable_abi: bool | None = None
    is_build: bool = False
    driver: int | None = None  # the oldest driver branch that must work


@dataclass(frozen=True)
class Terms:
    """A promise with its gaps filled in. Checks take this."""

    asked: Promise
    targets: tuple[Target, ...] | None
    is_full_list: bool  # a label such as sm80 names only the first GPU of a group
    cuda: CudaVersion | None
    exceptions: tuple[GpuException, ...]

    @property
    def gpus(self) -> tuple[Arch, ...]:
        return gpus_named(self.targets or ())


def terms_for(facts: Facts, promise: Promise) -> Terms:
    record = facts.record
    targets = record.targets if record and promise.targets is None else promise.targets
    cuda = promise.cuda or (record and record.cuda)
    recorded = record.gpu_exceptions if record else ()
    return Terms(
        asked=promise,
        targets=(facts.label.targets or None) if targets is None else targets,
        is_full_list=targets is not None,
        cuda=cuda_version(cuda) if cuda else facts.label.cuda,
        exceptions=tuple(dict.fromkeys((*promise.gpu_exceptions, *recorded))),
    )
