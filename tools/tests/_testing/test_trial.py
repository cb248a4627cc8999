"""`wheelmill test` on real wheels of the tiny sample."""

import json

import pytest

from helpers.building import append
from helpers.projects import replace_in, wheelmill, wheelmill_json
from wheelmill._base.files import sha256_file
from wheelmill._project.package import load_package
from wheelmill._targets.driver import Device, detect_devices
from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import Platform
from wheelmill._targets.versions import RUNNING_PYTHON
from wheelmill._testing.sandbox import Sandbox, current_base
from wheelmill._testing.trial import Trial
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE, read_lock, write_lock
from wheelmill._wheel.evidence import DistFile, load_evidence, outcome_at

without_gpu = pytest.mark.skipif(bool(detect_devices()), reason="needs a machine with no GPU")


@pytest.fixture
def project(sample_project, scratch_cache):
    folder = sample_project()
    (folder / ".env").write_text(f"WHEELMILL_CACHE_DIR={scratch_cache}\n")
    return folder


def build(project, variant):
    (built,) = wheelmill_json(project, "build", "--variant", variant)["wheels"]
    return project / built["path"]


def outcomes(wheel):
    results = load_evidence(wheel.parent, sha256_file(wheel))
    return [outcome_at(results, level) for level in ("inspected", "imported", "gpu")]


@without_gpu
def test_without_a_gpu_the_run_is_skipped_and_never_passed(project):
    wheel = build(project, "all")
    assert "skipped: no GPU here" in wheelmill(project, "test").stdout
    assert outcomes(wheel) == ["passed", "passed", "skipped"]
    assert "no wheel ran on a GPU" in wheelmill(project, "test", "--require-gpu", expect=1).stderr


def test_a_module_that_nothing_else_imports_is_imported(project):
    (project / "src/tiny/rare.py").write_text("raise OSError('only seen on import')\n")
    wheel = build(project, "pure")
    assert "import tiny.rare: OSError: only seen" in wheelmill(project, "test", expect=1).stderr
    assert outcomes(wheel) == ["passed", "failed", "skipped"]
    replace_in(project / "pyproject.toml", "smoke =", 'skip-imports = ["tiny.r*"]\nsmoke =')
    wheelmill(project, "test")


def test_an_abort_on_the_error_path_fails_the_smoke_test(project):
    replace_in(project / "csrc/check.cpp", "std::invalid_argument", "std::out_of_range")
    build(project, "all")
    assert (
        "The smoke script failed (killed by SIGABRT)" in wheelmill(project, "test", expect=1).stderr
    )


def test_without_a_smoke_script_each_library_is_loaded(project):
    replace_in(project / "pyproject.toml", 'smoke = "tests/smoke.py"', "")
    (project / "src/tiny/__init__.py").write_text("")
    (project / "csrc/check.cpp").write_text("int absent();\nint value = absent();\n")
    # The gate would stop this wheel before any test.
    waiver = '[[tool.wheelmill.waivers]]\ncheck = "loading"\nreason = "it is a test"\n'
    append(project / "pyproject.toml", waiver)
    build(project, "all")
    assert "undefined symbol" in wheelmill(project, "test", expect=1).stderr


def test_the_checkout_cannot_stand_in_for_the_wheel(project):
    build(project, "pure")
    (project / "src/tiny/__init__.py").write_text("raise SystemExit('from the checkout')\n")
    results = wheelmill_json(project, "test", "--current-torch", PYTHONPATH=project / "src")[
        "results"
    ]
    assert results[0]["outcome"] == "passed"


@without_gpu
@pytest.mark.parametrize(
    ("gpu", "suite", "outcome", "detail"),
    [
        (Arch(7, 5), "pass", "skipped", "no code for this machine's Fake (7.5)"),
        (Arch(9, 0), "pass", "skipped", "no passing test used the GPU (1 passed)"),
        (Arch(9, 0), "assert 1 == 2", "failed", "assert 1 == 2"),
    ],
)
@pytest.mark.integration
def test_a_suite_counts_only_if_it_used_a_fitting_gpu(
    project, tmp_path, gpu, suite, outcome, detail
):
    wheel = build(project, "all")
    (project / "tests/test_scale.py").write_text(f"def test_it():\n    {suite}\n")
    trial = Trial(DistFile.read(wheel), load_package(project), pair=None)
    sandbox = Sandbox(tmp_path, current_base(), trial.wheel, project / "log", print)
    trial.run(sandbox, [Device("Fake", gpu)], cpu_suite=False)
    assert trial.gpu.outcome == outcome
    assert detail in trial.gpu.detail


def test_an_empty_dist_is_an_error(project):
    assert "There are no wheels in dist" in wheelmill(project, "test", expect=2).stderr


def test_the_suite_runs_on_the_cpu_when_asked(project):
    build(project, "pure")
    assert "test_scale" in wheelmill(project, "test", "--cpu-suite", expect=1).stderr
    (project / "tests/test_scale.py").write_text("def test_it():\n    import tiny\n")
    assert "on the CPU, 1 passed" in wheelmill(project, "test", "--cpu-suite").stdout


def test_with_no_pairs_the_running_python_tests_though_the_lock_lacks_it(project):
    replace_in(project / "matrix.yaml", "tests:\n  - python: 3.10\n", "")
    build(project, "pure")
    lock = read_lock(project / LOCK_FILE)
    lock.pop(needs.python(RUNNING_PYTHON, Platform.host()).key, None)
    write_lock(project / LOCK_FILE, lock)
    result = wheelmill(project, "test", "--json")
    imported, _ = json.loads(result.stdout)["results"]
    assert (imported["outcome"], imported["environment"]) == ("passed", {"python": RUNNING_PYTHON})
    assert f"does not pin python-{RUNNING_PYTHON}" in result.stderr


def test_a_listed_python_that_the_lock_lacks_is_refused(project):
    build(project, "pure")
    replace_in(project / "matrix.yaml", "python: 3.10", "python: 3.13")
    assert "Run `wheelmill lock`" in wheelmill(project, "test", expect=2).stderr
