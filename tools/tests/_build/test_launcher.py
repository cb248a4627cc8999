import re
import threading

import pytest

from wheelmill._build.inside.extensions import Commands
from wheelmill._build.inside.launcher import command_for

CONFIG = {
    "tools": {"nvcc": "real-nvcc", "g++": "real-g++"},
    "sccache": "sccache",
    "cross_runtime": "",
    "link_flags": ["-static-libstdc++"],
    "work": "/c/w",
    "project": "/c/w/src",
    "cache": "/c",
    "off": [],
    "codes": ["sm_80", "sm_90"],
    "gpus": ["80", "90"],
    "reach": {"90a": ["90"], "100a": ["100"], "100f": ["100", "103"]},
    "exceptions": [],
    "cxx_standard": None,
    "debug_symbols": False,
}
SOURCE = "/c/w/src/a.cu"


def launch(tool, flags, source=SOURCE, **changes):
    events = []
    return command_for(tool, [*flags.split(), "-c", source], CONFIG | changes, events), events


def codes_in(command):
    return " ".join(re.findall(r",code=(\w+)", " ".join(command)))


def test_it_names_a_source_and_sets_the_host_compiler():
    command, _ = launch("nvcc", "-ccbin theirs", "/c/w/src/a b,c.cu")
    assert command[:3] == ["sccache", "/c/w/cuda/host/nvcc", "-ccbin=/c/w/cuda/host/g++"]
    assert "-Xfatbin=--ident=a%20b%2Cc.cu" in command
    assert "theirs" not in command


@pytest.mark.parametrize("arguments", [["--version"], ["-c", "/c/w/build/CMakeScratch/x/a.cpp"]])
def test_it_passes_other_calls_through(arguments):
    assert command_for("g++", arguments, CONFIG, []) == ["real-g++", *arguments]


@pytest.mark.parametrize("output", ["--output-file a.so", "-oa.so", "-o=a.so", "@words"])
def test_a_link_is_known_however_its_output_is_named(output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words").write_text("-o a.so")
    assert "-static-libstdc++" in command_for("nvcc", ["a.o", *output.split()], CONFIG, [])


def test_a_link_gets_our_flags_once_whether_it_passes_them_on_or_not():
    for given in ([], ["-static-libstdc++"]):
        command = command_for("g++", ["a.o", "-o", "a.so", *given], CONFIG, [])
        assert command == ["/c/w/cuda/host/g++", "a.o", "-o", "a.so", "-static-libstdc++"]


@pytest.mark.parametrize(
    ("flags", "codes"),
    [
        ("", "sm_80 sm_90"),
        ("-arch=native", "sm_80 sm_90"),
        ("-arch sm_89", "sm_80 sm_90"),
        ("--gpu-architecture=compute_70 --gpu-code=sm_70,sm_75", "sm_80 sm_90"),
        ("--generate-code=arch=compute_89,code=[compute_89,sm_89]", "sm_80 sm_90"),
        (
            "-gencode arch=compute_75,code=sm_75 -gencode arch=compute_90a,code=sm_90a",
            "sm_80 sm_90a",
        ),
    ],
)
def test_the_wheels_gpus_are_imposed(flags, codes):
    command, events = launch("nvcc", flags)
    assert codes_in(command) == codes
    assert not re.search("native|89|70|75", " ".join(command))
    assert [kind for kind, _ in events] == ["gpu-list"]


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("-gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_80,code=sm_80", {}),
        ("-ptx -arch=compute_70", {}),
        ("-arch=sm_70", {"off": ["gpu-list"]}),
        ("-arch=sm_90", {"exceptions": [{"source": "*/a.cu", "codes": ["sm_90"], "gpus": ["90"]}]}),
    ],
)
def test_a_list_is_left_alone_where_it_is_meant(flags, changes):
    command, events = launch("nvcc", flags, **changes)
    assert (command[-2 - len(flags.split()) : -2], events) == (flags.split(), [])


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("-gencode=arch=compute_90a,code=sm_90a", "sm_90a"),
        ("-gencode=arch=compute_90a,code=sm_90a -gencode=arch=compute_100a,code=sm_100a", "sm_90a"),
        ("-arch=sm_100f", "sm_100f"),
    ],
)
def test_a_file_for_special_targets_keeps_those_that_it_needs(flags, kept):
    command, events = launch("nvcc", flags)
    assert codes_in(command) == kept
    assert ("kept", f"a.cu {kept}") in events


def test_a_declared_exception_narrows_a_projects_fixed_list():
    exceptions = [{"source": "*/a.cu", "codes": ["sm_89", "sm_90"], "gpus": ["89", "90"]}]
    assert codes_in(launch("nvcc", "-arch=sm_75", exceptions=exceptions)[0]) == "sm_90"


@pytest.mark.parametrize(
    ("flags", "standard", "left"),
    [
        ("-march=native -O3", None, "-O3"),
        ("-Xcompiler -march=native -O3", None, "-O3"),
        ("-Xcompiler=-fPIC,-march=native,-O2", None, "-Xcompiler=-fPIC,-O2"),
        ("-Xcompiler=-mtune=native -march=x86-64-v2", None, "-march=x86-64-v2"),
        ("-std=c++17", 20, "-std=c++20"),
        ("--std c++14 -std=gnu++1z", 20, "--std c++20 -std=gnu++20"),
        ("-std=c++23", 20, "-std=c++23"),
        ("-O2", 20, "-O2 -std=c++20"),
        ("-O2", 17, "-O2"),
    ],
)
def test_host_flags(flags, standard, left):
    command, events = launch("g++", flags, "/c/w/src/a.cpp", cxx_standard=standard)
    own = [word for word in command[2:] if not re.match("-ffile-prefix|-c$|/c/w", word)]
    assert own == left.split()
    assert bool(events) == (flags != left)


def test_compiles_run_side_by_side_but_wait_for_a_link_that_reads_their_object():
    together, done = threading.Barrier(2, timeout=10), []

    def run(command):
        if command[0] in ("a", "b"):
            together.wait()
        done.append(command[0])

    commands = Commands(run, jobs=4)
    for command in ("a -c -o a.o", "b -c -o b.o", "link a.o b.o -o x.so", "again -c -o a.o"):
        commands.start(command.split())
    commands.finish()
    assert done[2:] == ["link", "again"]


def test_a_failed_compile_fails_the_build_and_nothing_is_linked():
    done = []
    commands = Commands(lambda command: done.append(int(command[0])), jobs=2)
    commands.start(["broken", "-c", "-o", "a.o"])
    commands.start(["1", "a.o", "-o", "x.so"])
    with pytest.raises(ValueError, match="broken"):
        commands.finish()
    assert done == []
