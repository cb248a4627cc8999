import hashlib
import json
import os
import shutil

import pytest

from helpers.indexes import add_wheel
from helpers.projects import REPOSITORY, commit_all, git, replace_in, wheelmill, wheelmill_json
from helpers.verdicts import refused
from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.files import write_text
from wheelmill._plan.plan import make_plan
from wheelmill._project.matrix import load_matrix
from wheelmill._project.pyproject import Declarations
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import LINUX_AARCH64, LINUX_X86_64, Platform, parse_platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE, read_lock, write_lock
from wheelmill._toolchain.pins import Pins

LOCK = REPOSITORY / LOCK_FILE
CUDA = Cuda(12, 8)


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


def test_a_refresh_drops_what_no_machine_uses(sample_project):
    project = sample_project()
    changes = wheelmill_json(project, "lock")["changes"]
    assert set(changes.values()) == {"kept", "removed"}
    assert not any("aarch64" in key for key in read_lock(project / LOCK_FILE))


def test_a_lock_with_no_compilers_for_a_machine_lets_it_solve_its_own(tmp_path):
    pins = Pins(LOCK, Cache(tmp_path, Reporter()), (tmp_path / "no-channel").as_uri())
    with pytest.raises(StepError, match="no-channel"):
        pins.of(needs.compilers(Cuda(12, 8), LINUX_AARCH64, LINUX_AARCH64, "2.28"))


@pytest.mark.linux("it asks for a Linux build")
def test_a_tag_and_the_checkout_share_the_lock(sample_project):
    project = sample_project()
    git(project, "tag", "v1.0.0")
    own = needs.of_plan(make_plan(load_matrix(project / "matrix.yaml")), LINUX_X86_64)[0]
    (other,) = (s for k, s in read_lock(LOCK).items() if "build-" in k and k != own.key)
    replace_in(project / "pyproject.toml", json.dumps(own.specs), json.dumps(other.specs))
    locked = read_lock(LOCK)
    write_lock(project / LOCK_FILE, {key: locked[key] for key in locked if key != own.key})
    commit_all(project)
    error = wheelmill_json(project, "build", "--ref", "v1.0.0", expect=2)
    assert error["code"] == "stale-lock"
    assert "wheelmill lock --ref v1.0.0" in error["error"]
    shutil.copy(LOCK, project)
    wheelmill(project, "lock", "--ref", "v1.0.0")
    assert sum(key.startswith("build-") for key in read_lock(project / LOCK_FILE)) == 2


@pytest.fixture
def two_machines(tmp_path, monkeypatch):
    """A project for both, with an index of all that it needs. No package can be installed."""
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n'
        '[project]\nname = "a"\nversion = "1"\n'
    )
    matrix = "packages: .\ncuda: [cpu, 12.8]\ngpus: 9.0\nplatforms: [x86_64, aarch64]\n"
    (tmp_path / "matrix.yaml").write_text(matrix)
    add_wheel(tmp_path / "simple", "backend", "1")
    versions = dict.fromkeys(("cmake", "ninja", "sccache", *needs.toolkit_specs(CUDA)[1:]), "1")
    versions |= {"cuda-version": "12.8", "python": "3.12.0"}
    for subdir in ("linux-64", "linux-aarch64", "noarch"):
        own = versions | {f"gxx_{subdir}": "13.1", f"sysroot_{subdir}": "2.28"}
        packages = {
            f"{name}-{version}-0_cpython.conda": {
                **{"name": name, "version": version, "build": "0_cpython", "build_number": 0},
                **{"subdir": subdir, "sha256": hashlib.sha256(name.encode()).hexdigest()},
            }
            for name, version in (own.items() if subdir != "noarch" else ())
        }
        index = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": packages}
        write_text(tmp_path / "channel" / subdir / "repodata.json", json.dumps(index))
    monkeypatch.setenv("WHEELMILL_CHANNEL", (tmp_path / "channel").as_uri())
    monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "simple").as_uri())
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_either_machine_writes_the_same_lock_for_both(two_machines, monkeypatch, cli):
    lock, texts = two_machines / LOCK_FILE, set()
    plan = make_plan(load_matrix(two_machines / "matrix.yaml"))
    for host in (LINUX_X86_64, LINUX_AARCH64):
        monkeypatch.setattr(Platform, "host", lambda host=host: host)
        lock.unlink(missing_ok=True)
        assert cli("lock")[0] == 0
        texts.add(lock.read_text())
    assert len(texts) == 1
    pins = Pins(lock, Cache(two_machines / "cache", Reporter()), "file:///no-channel")
    for machine in (LINUX_X86_64, LINUX_AARCH64):
        conda = [need for need in needs.of_plan(plan, machine) if need.kind == "conda"]
        assert len(conda) == 3
        assert {pin.subdir for need in conda for pin in pins.of(need)} == {machine.conda_subdir}
    replace_in(two_machines / "matrix.yaml", "[cpu, 12.8]", "12.8")
    changes = cli("lock", "--json")[1]["changes"]
    removed = {key for key in changes if changes[key] != "kept"}
    assert removed == {"cpu-x86_64 on linux-64", "cpu-aarch64 on linux-aarch64"}


def publish(project, name, version, *depends):
    path = project / "channel/linux-64/repodata.json"
    index = json.loads(path.read_text())
    index["packages.conda"][f"{name}-{version}-0.conda"] = {
        **{"name": name, "version": version, "build": "0", "build_number": 0, "depends": depends},
        **{"subdir": "linux-64", "sha256": hashlib.sha256(version.encode()).hexdigest()},
    }
    path.write_text(json.dumps(index))


def test_extras_are_solved_to_fit_the_locked_compilers(two_machines, monkeypatch, cli):
    monkeypatch.setattr(Platform, "host", lambda: LINUX_X86_64)

    def locked(extras, *flags):
        matrix = f"packages: [{{path: ., toolchain: {extras}}}]\ncuda: 12.8\ngpus: 9.0\n"
        (two_machines / "matrix.yaml").write_text(matrix)
        assert cli("lock", *flags)[0] == 0
        entries = read_lock(two_machines / LOCK_FILE)
        (entry,) = (entry for key, entry in entries.items() if key.startswith("cuda-"))
        return entry.added, {pin.name: pin.version for pin in entry.pins}

    publish(two_machines, "first", "1")
    assert locked("[first]")[0] == ("first",)
    publish(two_machines, "cmake", "2")
    publish(two_machines, "second", "1", "cmake 1.*")
    publish(two_machines, "second", "2", "cmake 2.*")
    added, versions = locked("[first, second]")
    assert (added, versions["cmake"], versions["second"]) == (("first", "second"), "1", "1")
    added, versions = locked("[first, second]", "--upgrade")
    assert (added, versions["cmake"], versions["second"]) == (("first", "second"), "2", "2")
    added, versions = locked("[cmake<2]")
    assert (added, versions["cmake"]) == ((), "1")


def test_what_another_machine_cannot_get_is_noted(two_machines, monkeypatch, cli):
    monkeypatch.setattr(Platform, "host", lambda: LINUX_X86_64)
    replace_in(two_machines / "channel/linux-aarch64/repodata.json", "cmake", "other")
    status, said = cli("lock")
    assert status == 0
    assert "cpu-aarch64 on linux-aarch64 is not pinned" in said
    monkeypatch.setattr(Platform, "host", lambda: LINUX_AARCH64)
    assert cli("lock", "--json")[1]["code"] == "no-toolchain"


def test_a_new_toolkit_of_another_machine_is_pinned_without_running_it(two_machines, monkeypatch):
    monkeypatch.setattr(Platform, "host", lambda: LINUX_X86_64)
    monkeypatch.delitem(BUILD_TOOLKITS, CUDA)
    need = needs.compilers(CUDA, LINUX_AARCH64, LINUX_AARCH64, "2.28")
    pins = Pins(None, Cache(two_machines / "cache", Reporter()), os.environ["WHEELMILL_CHANNEL"])
    assert "cuda-nvcc" in {pin.name for pin in pins.of(need)}


def test_a_cell_that_needs_an_arm_machine_is_refused_on_another(sample_project):
    project = sample_project()
    replace_in(project / "matrix.yaml", "gpus:", "platforms: [x86_64, aarch64]\ngpus:")
    refusal = wheelmill_json(project, "build", "--platform", "aarch64", expect=2)
    assert refusal["code"] == "wrong-machine"


def test_the_cpu_wheel_gets_none_of_nvidias_packages():
    asked = ["libcurand-dev", "cuda-nvtx-dev 12.*", "conda-forge::cudnn>=9", "libcurl", "zlib=1"]
    declared = Declarations.model_validate({"toolchain": asked})
    specs = needs.compilers(None, LINUX_X86_64, LINUX_X86_64, "2.28", declared).specs
    assert [spec for spec in specs if "cu" in spec or spec in asked] == ["libcurl", "zlib=1"]


@pytest.mark.parametrize("platform", ["x86_64", "aarch64"])
def test_the_lock_holds_each_python_that_a_test_will_ask_for(tmp_path, platform):
    pyproject = '[project]\nname = "a"\nversion = "1"\n[tool.wheelmill]\npython-tag = "cp313-abi3"'
    (tmp_path / "pyproject.toml").write_text(pyproject)
    matrix = f"packages: .\ncuda: 13.0\ngpus: 9.0\nplatforms: {platform}\ntests: {{python: 3.10}}"
    (tmp_path / "matrix.yaml").write_text(matrix)
    wanted = needs.of_plan(make_plan(load_matrix(tmp_path / "matrix.yaml")), LINUX_X86_64)
    assert needs.python("3.13", parse_platform(platform)) in wanted
