"""Real builds of the tiny sample."""

import json
import shutil
import tarfile
import zipfile

import pytest

from helpers.projects import commit_all, git, replace_in, wheelmill, wheelmill_json
from wheelmill._base.files import sha256_file
from wheelmill._wheel.evidence import load_evidence, outcome_at
from wheelmill._wheel.read import read_facts

TAG = "py3-none-manylinux_2_28_x86_64.whl"
SM80, SM90, WHOLE = (f"tiny-1.0.0+cu128{group}-{TAG}" for group in (".sm80", ".sm90", ""))
DEFAULT, PURE, SDIST = f"tiny-1.0.0-{TAG}", "tiny-1.0.0-py3-none-any.whl", "tiny-1.0.0.tar.gz"


def member(wheel, ending):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(ending))
        return archive.read(name)


def images(wheel):
    (library,) = wheelmill_json(wheel.parent, "inspect", wheel)["libraries"]
    return sorted(f"{image['kind']} {image['arch']}" for image in library["images"])


def turn_off(project, adjustment):
    replace_in(project / "pyproject.toml", "pure-env", f'no-adjust = "{adjustment}"\npure-env')


def by_name(output):
    return {wheel["wheel"]: wheel for wheel in output["wheels"]}


@pytest.fixture(scope="module")
def build(scratch_cache):
    def run(project, *arguments, **options):
        options.setdefault("WHEELMILL_CACHE_DIR", scratch_cache)
        return by_name(wheelmill_json(project, "build", *arguments, **options))

    return run


@pytest.fixture(scope="module")
def built(sample_project, build, tmp_path_factory):
    """Built from a path with spaces, on a host whose every compiler setting is wrong."""
    decoys = tmp_path_factory.mktemp("decoys")
    for name in ("nvcc", "gcc", "g++", "cmake", "ninja", "sccache"):
        (decoys / name).symlink_to(shutil.which("false"))
    host = dict.fromkeys(("CFLAGS", "CXXFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS"), "--no-such-flag")
    host |= dict.fromkeys(("CC", "CXX", "CUDACXX"), decoys / "nvcc")
    host |= {"CUDA_HOME": decoys, "CUDAARCHS": "75", "TINY_PURE": "1", "CMAKE_ARGS": "--wrong"}
    project = sample_project(folder=tmp_path_factory.mktemp("with") / "some spaces")
    path = f"{decoys}:{shutil.which('git').removesuffix('/git')}"
    return project, build(project, "--all", PATH=path, **host)


@pytest.fixture
def copy(built, tmp_path):
    git(tmp_path, "clone", built[0], "copy")
    return tmp_path / "copy"


def test_dist_holds_the_plan_and_the_checkout_is_untouched(built):
    project, _ = built
    assert {path.name for path in project.glob("dist/[!.]*")} == {
        *(SM80, SM90, WHOLE, DEFAULT, PURE, SDIST)
    }
    assert git(project, "status", "--porcelain", "--ignored").split() == ["!!", "dist/"]


def test_each_wheel_holds_just_its_gpus(built):
    dist = built[0] / "dist"
    assert images(dist / SM80) == ["cubin sm_80"]
    assert images(dist / WHOLE) == ["cubin sm_80", "cubin sm_90", "ptx sm_90"]
    assert member(dist / DEFAULT, ".so") == member(dist / WHOLE, ".so")
    assert read_facts(dist / PURE).libraries == ()


def test_each_group_is_sliced_from_the_one_compile(built):
    project, wheels = built
    assert {name for name in wheels if wheels[name]["cache_misses"] is not None} == {WHOLE}
    assert {name for name in wheels if wheels[name]["sliced"]} == {SM80, SM90}
    record = json.loads(member(project / "dist" / SM80, ".dist-info/wheelmill.json"))
    assert record["sliced_from"] == "8.0;9.0+PTX"


def test_the_slice_command_gives_the_bytes_that_a_build_does(built, tmp_path):
    wheelmill(tmp_path, "slice", built[0] / "dist" / WHOLE, "--gpus", "9.0", "--output", "out")
    assert sha256_file(tmp_path / "out" / SM90) == built[1][SM90]["sha256"]


def test_a_wheel_says_what_it_is_and_was_inspected(built):
    wheel = built[0] / "dist" / SM90
    record = json.loads(member(wheel, ".dist-info/wheelmill.json"))
    assert (record["variant"], record["gpus"], record["dirty"]) == ("cu128.sm90", "9.0", False)
    assert record["commit"] == git(built[0], "rev-parse", "HEAD").strip()
    assert record["toolchain"]["cuda-nvcc"].startswith("12.8.")
    sbom = json.loads(member(wheel, ".dist-info/sboms/wheelmill.cdx.json"))
    assert sbom["bomFormat"] == "CycloneDX"
    scopes = {component["name"]: component["scope"] for component in sbom["components"]}
    assert (scopes["cuda-cudart-static"], scopes["ninja"]) == ("required", "excluded")
    assert outcome_at(load_evidence(wheel.parent, sha256_file(wheel)), "inspected") == "passed"


def test_a_rerun_does_nothing_but_replace_a_damaged_wheel(built, build):
    project, first = built
    (project / "dist" / SM80).write_bytes(b"damaged")
    again = build(project, "--all")
    assert {name for name in again if again[name]["status"] != "up to date"} == {SM80}
    assert again[SM80]["sha256"] == first[SM80]["sha256"]


@pytest.mark.integration
def test_the_same_bytes_from_another_folder_and_cache_without_sccache(
    built, build, copy, new_cache
):
    again = build(
        copy, "--variant", "sm90", WHEELMILL_CACHE_DIR=new_cache(), WHEELMILL_SCCACHE="off"
    )
    assert again[SM90]["cache_hits"] is None
    assert again[SM90]["sha256"] == built[1][SM90]["sha256"]


@pytest.mark.integration
def test_an_edit_recompiles_only_its_file_and_marks_the_wheel_dirty(build, copy):
    replace_in(copy / "csrc/check.cpp", "return -1", "return -2")
    assert build(copy, "--variant", "sm90")[SM90]["cache_misses"] == 1
    assert read_facts(copy / "dist" / SM90).record.dirty


@pytest.mark.integration
def test_one_ptx_may_be_assembled_for_several_gpus(build, copy, new_cache):
    with (copy / "CMakeLists.txt").open("a") as cmake:
        cmake.write("set_target_properties(tiny PROPERTIES CUDA_ARCHITECTURES OFF)\n")
        flag = "-gencode=arch=compute_80,code=[sm_80,sm_86,sm_89]"
        cmake.write(f'string(APPEND CMAKE_CUDA_FLAGS " {flag}")\n')
    (cached,) = build(copy, "--gpus", "8.0;8.6;8.9").values()
    assert images(copy / cached["path"]) == ["cubin sm_80", "cubin sm_86", "cubin sm_89"]
    assert cached["cache_hits"] >= 2
    env = {"WHEELMILL_CACHE_DIR": new_cache(), "WHEELMILL_SCCACHE": "off"}
    (plain,) = build(copy, "--gpus", "8.0;8.6;8.9", **env).values()
    assert plain["sha256"] == cached["sha256"]


@pytest.mark.integration
def test_one_failure_shows_the_compilers_error_and_spares_separate_compiles(copy, scratch_cache):
    with (copy / "csrc/scale.cu").open("a") as source:
        source.write("#if __CUDA_ARCH__ == 900\nint broken = no_such_name;\n#endif\n")
    arguments = ("build", "--variant", "sm80,sm90")
    result = wheelmill(copy, *arguments, expect=1, WHEELMILL_CACHE_DIR=scratch_cache)
    assert 'error: identifier "no_such_name" is undefined' in result.stderr
    assert f"Full log: {scratch_cache}/logs/" in result.stderr
    assert [path.name for path in copy.glob("dist/*.whl")] == [SM80]
    assert not read_facts(copy / "dist" / SM80).record.sliced_from


def test_a_build_that_ignores_the_gpu_list_never_reaches_dist(build, copy):
    replace_in(
        copy / "CMakeLists.txt", "project(", "set(CMAKE_CUDA_ARCHITECTURES 80-real)\nproject("
    )
    turn_off(copy, "gpu-list")
    error = build(copy, "--variant", "all", expect=1)[WHOLE]["error"]
    assert "gpu-coverage" in error
    assert "ignored the GPU list" in error
    assert list((copy / "dist").iterdir()) == []


def test_a_build_for_the_cpu_only_fails_the_gate(build, copy):
    replace_in(copy / "pyproject.toml", "[tool.wheelmill]", '[tool.wheelmill]\nenv.TINY_PURE = "1"')
    assert "CPU only" in build(copy, "--variant", "all", expect=1)[WHOLE]["error"]


@pytest.mark.integration
def test_a_wheel_over_its_budget_fails_the_gate(build, copy):
    with (copy / "matrix.yaml").open("a") as matrix:
        matrix.write("size: {all: 10 kB}\n")
    assert "[size/over]" in build(copy, "--variant", "all", expect=1)[WHOLE]["error"]


def test_a_source_missing_from_the_sdist_is_named(build, copy):
    replace_in(copy / "pyproject.toml", "wheel.py-api", 'sdist.exclude = ["*.cpp"]\nwheel.py-api')
    turn_off(copy, "from-tree")
    error = build(copy, "--variant", "all", expect=1)[WHOLE]["error"]
    assert "which lacks csrc/check.cpp" in error


def test_an_overridden_gpu_list(build, copy):
    (copy / ".env").write_text("WHEELMILL_GPUS=sm_80\nWHEELMILL_JOBS=1\n")
    (name,) = build(copy)
    assert name == f"tiny-1.0.0+cu128.custom.sm80-{TAG}"
    assert not read_facts(copy / "dist" / name).record.publishable


def test_a_nightly_sdist_and_its_wheel_agree(build, copy):
    (name,) = build(copy, "--pypi", "--variant", "pure", "--nightly")
    version = name.split("-")[1]
    assert version.startswith("1.0.0.dev")
    with tarfile.open(copy / f"dist/tiny-{version}.tar.gz") as sdist:
        assert (
            f"Version: {version}\n" in sdist.extractfile(f"tiny-{version}/PKG-INFO").read().decode()
        )


def test_an_sdist_builds_without_a_matrix(built, build, tmp_path):
    sdist = built[0] / "dist" / SDIST
    assert list(build(tmp_path, sdist, "--cuda", "12.8", "--gpus", "9.0", "--output", "o")) == [
        WHOLE
    ]
    assert images(tmp_path / "o" / WHOLE) == ["cubin sm_90"]


@pytest.mark.parametrize(
    ("arguments", "env", "complaint"),
    [
        ([], {"WHEELMILL_CACHE_DIR": "a cache"}, "holds ' '"),
        (["--gpus", "10.3"], {}, "10.3 needs CUDA 12.9"),
        (["--cuda", "13.0"], {}, "no CUDA version '13.0'"),
        (["--variant", "sm90"], {"WHEELMILL_GPUS": "8.0"}, "replaces the matrix's variants"),
        (["."], {}, "--cuda 12.8 --gpus 9.0"),
        (["matrix.yaml", "--cuda", "12.8", "--gpus", "9.0"], {}, "not a readable sdist"),
        ([".", "--cuda", "11.8", "--gpus", "9.0"], {}, "Use 12.1 or later"),
    ],
)
def test_bad_usage_is_refused_before_anything_compiles(copy, arguments, env, complaint):
    result = wheelmill(copy, "build", *arguments, expect=2, **env)
    assert complaint in result.stderr
    assert "Compile" not in result.stderr


def test_an_uninitialised_submodule_is_an_error(copy):
    git(copy, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},third_party/lib")
    (copy / "third_party/lib").mkdir(parents=True)
    commit_all(copy)
    assert "git submodule update --init" in wheelmill(copy, "build", expect=2).stderr
