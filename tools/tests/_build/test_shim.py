"""How the shim reads a call and what it changes, with nvcc's real table of options."""

import re
import subprocess

import pytest

from helpers.launching import config_in
from wheelmill._payloads.compiler_shim.arguments import NotUnderstoodError, read_call
from wheelmill._payloads.compiler_shim.shim import adjusted, with_newer_standard

KERNEL = "__global__ void kernel(int* x) { *x = __CUDA_ARCH_LIST__; }\n"


@pytest.fixture
def config(toolchain_for, tmp_path, monkeypatch):
    for folder in ("src", "cuda"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "src")
    both = {"codes": ["sm_80", "sm_90"], "gpus": ["80", "90"], "link_flags": ["-s"]}
    return config_in(tmp_path, toolchain_for("12.8"), "/c") | both


@pytest.fixture
def launch(config):
    def launch(command, **changes):
        (tool, *words), events = command.split(), []
        call = adjusted(read_call(tool, words, config), config | changes, events)
        return call.words(config), events

    return launch


def codes_in(words):
    return " ".join(re.findall(r",code=(\w+)", " ".join(words)))


def test_it_names_a_source_and_sets_the_host_compiler(launch, config):
    words, _ = launch("nvcc --compiler-bindir theirs -c a%b,c.cu")
    assert f"-ccbin={config['work']}/cuda/host/g++" in words
    assert "-Xfatbin=--ident=a%25b%2Cc.cu" in words
    assert "theirs" not in words


@pytest.mark.parametrize("arguments", ["--version", "-c /c/w/build/CMakeScratch/x/a.cpp"])
def test_it_passes_other_calls_through(launch, arguments):
    assert launch(f"g++ {arguments}") == (arguments.split(), [])


@pytest.mark.parametrize(
    ("tool", "output"),
    [
        *(("nvcc", text) for text in ("--output-file a.so", "-o=a.so", "-optf words")),
        *(("g++", text) for text in ("-oa.so", "--output=a.so", "--output a.so", "@words")),
    ],
)
def test_a_link_is_known_however_its_output_is_named(config, tmp_path, tool, output):
    (tmp_path / "src/words").write_text('-o "a.so"')
    call = read_call(tool, ["a.o", *output.split()], config)
    assert (call.phase, call.output) == ("link", "a.so")


def test_a_link_gets_our_runtime_first_and_our_flags_once(launch):
    for given in ("", "-s"):
        words, _ = launch(f"g++ -Ltheirs a.o {given}", cxx_runtime="/ours")
        assert words == ["-L/ours", "-Ltheirs", "a.o", "-s"]
    assert launch("g++ -r a.o -o b.o")[0] == ["-r", "a.o", "-o", "b.o"]


@pytest.mark.parametrize(
    "flags", ["-Xcompiler -c", "-Xcudafe -E", "--fatbin-options -ptx", "-MF other.cu", "-D -cubin"]
)
def test_a_value_is_not_taken_for_an_option(config, flags):
    call = read_call("nvcc", [*flags.split(), "a.cu"], config)
    assert (call.phase, call.sources) == ("link", ["a.cu"])


@pytest.mark.parametrize(
    ("flags", "codes"),
    [
        ("", "sm_80 sm_90"),
        ("-arch=native", "sm_80 sm_90"),
        ("-arch all-major", "sm_80 sm_90"),
        ("-arch sm_89", "sm_80 sm_90"),
        ("--gpu-architecture=compute_70 --gpu-code=sm_70,sm_75", "sm_80 sm_90"),
        ("--generate-code=arch=compute_89,code=[compute_89,sm_89]", "sm_80 sm_90"),
        ('-gencode code="sm_89,compute_89",arch=compute_89', "sm_80 sm_90"),
        (
            "-gencode arch=compute_75,code=sm_75 -gencode arch=compute_90a,code=sm_90a",
            "sm_80 sm_90a",
        ),
        ("-arch=sm_89 -dlto", "compute_80 lto_80 compute_90 lto_90"),
        ("-gencode arch=compute_89,code=[lto_89,sm_89]", "lto_80 sm_80 lto_90 sm_90"),
    ],
)
@pytest.mark.parametrize("place", ["words", "file", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"])
def test_the_wheels_gpus_are_imposed(launch, tmp_path, monkeypatch, flags, codes, place):
    if place == "file":
        (tmp_path / "src/outer").write_text("--options-file inner")
        (tmp_path / "src/inner").write_text(flags)
        flags = "-optf=outer"
    elif place != "words":
        monkeypatch.setenv(place, flags)
        flags = ""
    words, events = launch(f"nvcc {flags} -c a.cu")
    assert codes_in(words) == codes
    assert not re.search(r"native|all-major|_(89|70|75)|-dlto|options-file", " ".join(words))
    assert "gpu-list" in dict(events)


def test_what_else_a_file_of_options_holds_means_the_same(launch, config, tmp_path):
    (tmp_path / "src/words").write_text('-DA="b c" -arch sm_70 -DB=\\"d\\" -I "e f"\n-DC=g\\\\h')

    def defined(words):
        command = [config["tools"]["nvcc"], *words, f"-ccbin={config['tools']['g++']}", "--dryrun"]
        listed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return set(re.findall(r'-[DI] ?"[^"]*"', listed))

    plain = ["-optf", "words", "-c", "a.cu"]
    assert defined(launch(f"nvcc {' '.join(plain)}")[0]) == defined(plain) > {'-D "A=b c"'}


def test_a_family_suffix_on_the_virtual_architecture_is_kept(launch):
    flags = "-gencode arch=compute_100f,code=sm_100 -arch=sm_75"
    words, _ = launch(f"nvcc {flags} -c a.cu", codes=["sm_90", "sm_100"], gpus=["90", "100"])
    assert words[-1] == "-gencode=arch=compute_100f,code=sm_100"


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("-gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_80,code=sm_80", {}),
        ("-gencode=arch=compute_80,code=[sm_80,sm_90]", {}),
        ("-ptx -arch=compute_70", {}),
        ("-arch=sm_70", {"off": ["gpu-list"]}),
        ("-arch=sm_90", {"exceptions": [{"source": "*/a.cu", "codes": ["sm_90"], "gpus": ["90"]}]}),
    ],
)
def test_a_list_is_left_alone_where_it_is_meant(launch, flags, changes):
    words, events = launch(f"nvcc {flags} -c a.cu", **changes)
    assert words[-2 - len(flags.split()) : -2] == flags.split()
    assert "gpu-list" not in dict(events)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("-gencode=arch=compute_90a,code=sm_90a", "sm_90a"),
        ("-gencode=arch=compute_90a,code=sm_90a -gencode=arch=compute_100a,code=sm_100a", "sm_90a"),
        ("-arch=sm_100f", "sm_100f"),
    ],
)
def test_a_file_for_special_targets_keeps_those_that_it_needs(launch, flags, kept):
    words, events = launch(f"nvcc {flags} -c a.cu")
    assert codes_in(words) == kept
    assert ("kept", f"a.cu%20for%20{kept[3:]} {kept}") in events
    assert codes_in(launch(f"nvcc {flags} -dlink a.o")[0]) == kept


def test_the_ptx_that_comes_with_a_special_target_serves_later_gpus(launch):
    wheel = {"codes": ["sm_80", "sm_90", "sm_120"], "gpus": ["80", "90", "120"]}
    assert codes_in(launch("nvcc -arch=sm_90a -c a.cu", **wheel)[0]) == "sm_90a sm_120"


def test_a_declared_exception_narrows_a_projects_fixed_list(launch):
    exceptions = [{"source": "*/a.cu", "codes": ["sm_89", "sm_90"], "gpus": ["89", "90"]}]
    assert codes_in(launch("nvcc -arch=sm_75 -c a.cu", exceptions=exceptions)[0]) == "sm_90"


@pytest.mark.parametrize(
    ("flags", "arch"),
    [("-cubin -arch=native", "sm_90"), ("--cubin", "sm_90"), ("-ptx -arch native", "compute_90")],
)
def test_code_for_the_machines_gpu_is_made_for_the_wheels(launch, flags, arch):
    assert launch(f"nvcc {flags} a.cu", codes=["sm_90", "compute_90"])[0][-1] == f"-arch={arch}"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-cubin -arch=native", "one GPU at a time"),
        ("-shared -dlto -arch=sm_80", "one GPU at a time"),
        ("-c -arch=hopper", "no GPU target"),
        ("-c -gencode sm_90", "is not like"),
        ("-c -optf absent", "cannot read the options"),
    ],
)
def test_what_cannot_be_followed_stops_the_call(launch, flags, complaint):
    with pytest.raises(NotUnderstoodError, match=complaint):
        launch(f"nvcc {flags} a.cu")


@pytest.mark.parametrize(
    ("command", "standard", "raised"),
    [
        ("g++ -std=c++17", 20, "-std=c++20"),
        ("g++ --std c++14 -std=gnu++1z", 20, "-std=gnu++20"),
        ("nvcc --std c++14", 17, "-std=c++17"),
        ("nvcc", 20, "-std=c++20"),
        ("g++ -std=c++23", 20, None),
        ("g++", 17, None),
    ],
)
def test_a_standard_that_is_too_old_for_torch(config, command, standard, raised):
    tool, *words = command.split()
    call = read_call(tool, [*words, "-c", "a.cpp"], config)
    newer = with_newer_standard(call, config | {"cxx_standard": standard})
    assert (newer and newer.words(config)) == (raised and ["-c", "a.cpp", raised])


def test_the_standard_is_raised_only_for_a_file_that_fails_without(bench):
    fine, needy = "long year = __cplusplus;\n", 'static_assert(__cplusplus > 202000, "");\n'
    for text, is_raised in ((fine, False), (needy, True)):
        compiled = bench.run("g++ -std=c++14 -c a.cpp", {"a.cpp": text}, cxx_standard=20)
        assert ("cxx-standard" in compiled.journal.adjustments) == is_raised


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ("g++ -march=native -c a.cpp", {}),
        ("g++ @words -c a.cpp", {}),
        ("nvcc -Xcompiler @words -c a.cpp", {}),
        ("nvcc -c a.cpp", {"NVCC_APPEND_FLAGS": "--compiler-options -O1,-march=native"}),
        ("nvcc -forward-unknown-to-host-compiler -optf words -c a.cpp", {}),
    ],
)
def test_the_machines_cpu_is_dropped_wherever_it_is_named(bench, command, env):
    files = {"words": "-fPIC -march=native", "a.cpp": "#ifdef __SSE4_2__\n#error native\n#endif\n"}
    assert "native-cpu" in bench.run(command, files, env=env).journal.adjustments
    bench.run(command, files, env=env, off=["native-cpu"], status=1)


def test_a_projects_dependency_file_is_written(bench):
    files = {"a.cu": f'#include "b.h"\n{KERNEL}', "b.h": ""}
    for _ in ("compiled", "cached"):
        bench.run("nvcc -MD -MF a.d -c a.cu", files)
        assert "b.h" in (bench.work / "src/a.d").read_text()
