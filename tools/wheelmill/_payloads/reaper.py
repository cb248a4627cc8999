"""Kill what wheelmill started. As a script, do so when wheelmill itself has been killed.

The script reads `+PID` and `-PID` lines. The end of its input means that wheelmill is gone.
"""

import contextlib
import os
import sys

import psutil


def kill_session(leader: int) -> None:
    """Kill a process and all that it started. Ninja moves each compiler to a group of its own."""
    killed: set[int] = set()
    while members := _members(leader) - killed:
        for pid in members:
            with contextlib.suppress(psutil.Error):
                psutil.Process(pid).kill()
        killed |= members


def _members(leader: int) -> set[int]:
    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                members.add(pid)
    return members


if __name__ == "__main__":
    leaders: set[int] = set()
    for line in sys.stdin:
        (leaders.add if line[0] == "+" else leaders.discard)(int(line[1:]))
    for leader in leaders:
        kill_session(leader)
