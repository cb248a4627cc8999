import subprocess
import sys
import time

import psutil
import pytest

from helpers.waiting import is_gone, wait_until
from wheelmill._base.errors import OutOfTime, StepError
from wheelmill._base.process import run

# Starts a grandchild in a process group of its own, as Ninja does, and prints its id.
SPAWNER = (
    "import subprocess, sys, time;"
    "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'],"
    " process_group=0);"
    "print(child.pid, flush=True); time.sleep(60)"
)


def test_a_failure_shows_the_first_error_and_the_log(tmp_path):
    script = "print('noise\\n' * 99 + 'a.cu(3): error: oops' + '\\nmore' * 99); exit(3)"
    with pytest.raises(StepError) as failure:
        run([sys.executable, "-c", script], what="Compiling", log=tmp_path / "log")
    message = str(failure.value)
    assert message.startswith("Compiling failed (exit status 3)")
    assert "a.cu(3): error: oops" in message
    assert message.count("\n") < 40
    assert message.endswith(str(tmp_path / "log"))
    assert (tmp_path / "log").read_text().count("\nnoise") == 99


def test_a_missing_program_is_no_traceback():
    with pytest.raises(StepError, match="cannot run no-such-program"):
        run(["no-such-program"], what="Trying")


def test_a_python_may_print_any_letter():
    assert run([sys.executable, "-c", "print('日本 é')"], what="Printing") == "日本 é\n"


def test_a_deadline_ends_a_grandchild_whose_parent_is_gone():
    script = (
        "import subprocess, sys;"
        "print(subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)'],"
        " stdout=sys.stdout).pid)"
    )
    started, said = time.monotonic(), []
    with pytest.raises(OutOfTime):
        run([sys.executable, "-c", script], what="", on_line=said.append, deadline=started + 4)
    assert wait_until(lambda: is_gone(int(said[0])), 20)
    assert time.monotonic() - started < 60


def test_an_interrupt_kills_grandchildren():
    def interrupt(line):
        raise KeyboardInterrupt(int(line))

    with pytest.raises(KeyboardInterrupt) as interrupted:
        run([sys.executable, "-c", SPAWNER], what="Spawning", on_line=interrupt)
    assert wait_until(lambda: is_gone(interrupted.value.args[0]), 20)


def test_a_killed_wheelmill_takes_its_children_along():
    script = (
        "import sys; from wheelmill._base.process import run;"
        "from wheelmill._base.calls import public; run = public(run);"
        "run([sys.executable, '-c', sys.argv[1]], what='', on_line=lambda x: print(x, flush=True))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, SPAWNER], stdout=subprocess.PIPE
    ) as parent:
        grandchild = int(parent.stdout.readline())
        assert psutil.pid_exists(grandchild)
        parent.kill()
    assert wait_until(lambda: is_gone(grandchild), 20)
