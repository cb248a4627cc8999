"""How many compilers may run at once."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from wheelmill._build.compile.backend import Backend

_CGROUPS = Path("/sys/fs/cgroup")


def budget_jobs(cores: int, memory: int, memory_per_job: int) -> int:
    return max(1, min(cores, memory // memory_per_job))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (math.ceil(quota / period) for quota, period in _container_limits("cpu.max"))
    return min([cores or 1, *quotas])


def usable_memory() -> int:
    limits = (limit for (limit,) in _container_limits("memory.max"))
    return min([int(psutil.virtual_memory().available), *limits])


def _container_limits(name: str) -> Iterator[tuple[int, ...]]:
    """The limit of this process's cgroup and of each above it, where one is set."""
    own = ""
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    for group in (Path(own), *Path(own).parents):
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit
            yield tuple(map(int, (_CGROUPS / group / name).read_text().split()))


def job_count(backend: Backend) -> int:
    each = backend.setup.package.declared.memory_per_job
    return backend.toolbox.settings.jobs or budget_jobs(usable_cores(), usable_memory(), each)


def most_jobs(backend: Backend) -> int:
    """As many as the memory holds, whatever the cores, unless the user has set a number."""
    each = backend.setup.package.declared.memory_per_job
    return backend.toolbox.settings.jobs or max(1, usable_memory() // each)


def jobs_env(backend: Backend) -> dict[str, str]:
    count = backend.tally.jobs = job_count(backend)
    backend.progress(f"{count} at a time")
    return {"CMAKE_BUILD_PARALLEL_LEVEL": str(count), "MAX_JOBS": str(count)}
