import subprocess
import sys

import pytest

from helpers.projects import SAMPLES, wheelmill
from helpers.waiting import wait_until
from wheelmill._base.calls import Reporter
from wheelmill._base.process import excerpt
from wheelmill._build.compile.idle import IdleWatch

SOURCE = (SAMPLES / "tiny", "--cuda", "12.8", "--gpus", "9.0")


def test_a_compilers_error_is_shown_without_the_traceback_after_it():
    error = 'a.cu(3): error: identifier "x" is undefined'
    traceback = ["Traceback (most recent call last):", *['  File "a.py"'] * 25, "RuntimeError: no"]
    assert excerpt(["an error in a warning's text", "", *["ok"] * 40, error, *traceback]).endswith(
        error
    )


def test_an_idle_build_names_what_it_waits_on():
    reporter, notes = Reporter(), []
    reporter.note = notes.append
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(31)"]) as sleeper:
        watch = IdleWatch("The build", reporter, patience=0.01)
        wait_until(lambda: watch.look() or notes, 20)
        watch.look()
        sleeper.kill()
    (note,) = notes
    assert "sleep(31)" in note


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([*SOURCE, "--env", "NAME"], "--env takes KEY=VALUE"),
        ([*SOURCE, "--env", "A={gpus.cmak}"], "Did you mean 'gpus.cmake'"),
        ([*SOURCE, "--set", "kernel=false"], "Did you mean 'kernels'"),
        ([*SOURCE, "--set", "links-driver=true"], "Write the reason"),
        ([*SOURCE, "--no-adjust", "gpulist"], "Did you mean 'gpu-list'"),
        ([*SOURCE, "--patch", "none.patch"], "none.patch does not exist"),
        ([*SOURCE, "--extra-source", "../a=."], "leaves the project"),
        ([SAMPLES / "legacy", *SOURCE[1:]], "since setup.py has `import torch`"),
        (["causal-conv1d", *SOURCE[1:]], "NAME==VERSION"),
        (["--env", "A=1"], "goes with SOURCE"),
    ],
)
def test_a_wrong_lever_is_explained(tmp_path, arguments, complaint):
    assert complaint in wheelmill(tmp_path, "build", *arguments, expect=2).stderr
