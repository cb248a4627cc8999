"""Runs as a script beside an installed wheel: run pytest, and note whether it used the GPU.

A suite whose GPU tests all skip still passes, so the driver is asked if a context was made.
"""

import ctypes
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any


class Tally:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or report.outcome != "passed":
            self.outcomes[report.outcome] += 1


def has_gpu_context() -> bool:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    flags, active = ctypes.c_uint(), ctypes.c_int()
    failed = cuda.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    return not failed and bool(active.value)


def main() -> None:
    import pytest

    tests, answer = sys.argv[1:]
    tally = Tally()
    options = ["-q", "-p", "no:cacheprovider", "-m", "not integration"]
    status = pytest.main([tests, *options], plugins=[tally])
    summary = {"outcomes": tally.outcomes, "used_gpu": has_gpu_context()}
    Path(answer).write_text(json.dumps(summary), encoding="utf-8")
    sys.exit(status)


if __name__ == "__main__":
    main()
