import shutil

import pytest

from helpers.projects import REPOSITORY, replace_in, wheelmill, wheelmill_json
from helpers.verdicts import refused
from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import LINUX_X86_64, parse_platform
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE, read_lock, write_lock
from wheelmill._toolchain.pins import Pins

LOCK = REPOSITORY / LOCK_FILE


def test_the_committed_lock_holds_just_what_the_matrix_needs_and_no_address():
    wanted = needs.of_plan(make_plan(load_matrix(REPOSITORY / "matrix.yaml")), LINUX_X86_64)
    locked = {key: solution.specs for key, solution in read_lock(LOCK).items()}
    assert locked == {need.key: need.specs for need in wanted}
    assert "://" not in LOCK.read_text()


def test_a_lock_is_written_as_it_was_read(tmp_path):
    write_lock(tmp_path / LOCK_FILE, read_lock(LOCK))
    assert (tmp_path / LOCK_FILE).read_text() == LOCK.read_text()


@pytest.mark.parametrize(
    ("cuda", "glibc", "complaint"),
    [("12.9", "2.28", "does not pin cuda-12.9"), ("12.8", "2.34", "is out of date for cuda-12.8")],
)
def test_a_need_that_the_lock_lacks_is_never_solved_silently(tmp_path, cuda, glibc, complaint):
    pins = Pins(LOCK, Cache(tmp_path, Reporter()), "conda-forge")
    with refused("stale-lock", f"{complaint}.*Run `wheelmill lock`"):
        pins.of(needs.compilers(Cuda.parse(cuda), LINUX_X86_64, LINUX_X86_64, glibc))


@pytest.mark.parametrize(
    ("old", "new"), [("schema = 1", "<<<<<<< HEAD"), ('sha256 = "', 'sha256 = "x'), ("name", "nom")]
)
def test_a_damaged_lock(tmp_path, old, new):
    shutil.copy(LOCK, tmp_path)
    replace_in(tmp_path / LOCK_FILE, old, new)
    with refused("damaged-file"):
        read_lock(tmp_path / LOCK_FILE)


@pytest.mark.integration
def test_adding_a_toolkit_is_one_line_and_leaves_other_pins_alone(sample_project, scratch_cache):
    project, env = sample_project(), {"WHEELMILL_CACHE_DIR": scratch_cache}
    wheelmill(project, "lock", **env)
    # An old pin, which a fresh solve would replace.
    replace_in(project / LOCK_FILE, '"tzdata", version = "', '"tzdata", version = "0.')
    before = read_lock(project / LOCK_FILE)
    replace_in(project / "matrix.yaml", "cuda: 12.8\n", "cuda: [12.8, 12.9]\n")
    changes = wheelmill_json(project, "lock", **env)["changes"]
    added = "cuda-12.9-x86_64 on linux-64"
    assert {key: change for key, change in changes.items() if change != "kept"} == {added: "added"}
    after = read_lock(project / LOCK_FILE)
    assert {key: after[key] for key in before} == before
    replace_in(project / LOCK_FILE, '"tzdata", version = "0.', '"tzdata", version = "')
    wheelmill(project, "build", "--cuda", "12.9", "--variant", "sm90", **env)
    assert len(list(project.glob("dist/tiny-1.0.0+cu129.sm90-*.whl"))) == 1


@pytest.mark.parametrize(
    ("host", "removed"),
    [
        ("linux-aarch64", set()),
        (
            "linux-64",
            {
                "cuda-13.0-aarch64 on linux-64",
                "cuda-runtime-13.0 on aarch64",
                "python-3.10 on linux-aarch64",
            },
        ),
    ],
)
def test_a_refresh_drops_only_this_hosts_unused_entries(tmp_path, host, removed):
    shutil.copy(LOCK, tmp_path)
    wanted = needs.of_plan(make_plan(load_matrix(REPOSITORY / "matrix.yaml")), LINUX_X86_64)
    wanted = [need for need in wanted if "aarch64" not in need.key]
    pins = Pins(tmp_path / LOCK_FILE, Cache(tmp_path, Reporter()), "conda-forge")
    pins.refresh(wanted, host, upgrade=False)
    assert set(read_lock(LOCK)) - set(read_lock(tmp_path / LOCK_FILE)) == removed


def test_a_cell_that_needs_an_arm_machine_is_locked_without_and_skipped(sample_project):
    project = sample_project()
    replace_in(project / "matrix.yaml", "gpus:", "platforms: [x86_64, aarch64]\ngpus:")
    assert "must be built on linux-aarch64" in wheelmill(project, "lock").stderr
    assert not any("aarch64" in key for key in read_lock(project / LOCK_FILE))
    refusal = wheelmill(project, "build", "--platform", "aarch64", expect=2).stderr
    assert "CUDA 12.8 cannot be cross-built" in refusal


@pytest.mark.parametrize("platform", ["x86_64", "aarch64"])
def test_the_lock_holds_each_python_that_a_test_will_ask_for(tmp_path, platform):
    pyproject = '[project]\nname = "a"\nversion = "1"\n[tool.wheelmill]\npython-tag = "cp313-abi3"'
    (tmp_path / "pyproject.toml").write_text(pyproject)
    matrix = f"packages: .\ncuda: 13.0\ngpus: 9.0\nplatforms: {platform}\ntests: {{python: 3.10}}"
    (tmp_path / "matrix.yaml").write_text(matrix)
    wanted = needs.of_plan(make_plan(load_matrix(tmp_path / "matrix.yaml")), LINUX_X86_64)
    assert needs.python("3.13", parse_platform(platform)) in wanted
