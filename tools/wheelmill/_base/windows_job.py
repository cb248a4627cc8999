"""Windows' job objects. A job holds a process and all that it starts, even after their parents end.

Windows kills them when the job's last handle is closed, as it is if wheelmill is killed.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil

# For `creationflags`: the process must start nothing before it is in its job.
SUSPENDED = 0x4

_EXTENDED_LIMIT_INFORMATION, _KILL_ON_JOB_CLOSE = 9, 0x2000
_PROCESS_SET_QUOTA, _PROCESS_TERMINATE = 0x100, 0x1


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("priorities", ctypes.c_uint32 * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


@contextmanager
def in_job(suspended: int) -> Iterator[Callable[[], object]]:
    """Let the process with that id run, until the block ends or the yielded function is called."""
    limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
    with _handle("CreateJobObjectW", None, None) as job:
        setting = (_EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits))
        _call("SetInformationJobObject", job, *setting)
        rights = _PROCESS_SET_QUOTA | _PROCESS_TERMINATE
        with _handle("OpenProcess", rights, False, suspended) as process:
            _call("AssignProcessToJobObject", job, process)
        psutil.Process(suspended).resume()
        yield lambda: _call("TerminateJobObject", job, 1)


@contextmanager
def _handle(opener: str, *arguments: object) -> Iterator[ctypes.c_void_p]:
    handle = ctypes.c_void_p(_call(opener, *arguments, returns=ctypes.c_void_p))
    try:
        yield handle
    finally:
        _call("CloseHandle", handle)


def _call(name: str, *arguments: object, returns: type[Any] = ctypes.c_int) -> int:
    if sys.platform == "win32":
        function = ctypes.WinDLL("kernel32", use_last_error=True)[name]
        function.restype = returns
        if not (result := function(*arguments)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(result)
    raise NotImplementedError
