"""Shards and time limits, with real compilers and sccache."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid

import pytest

from helpers.building import LINK, NVCC, PAIR, build, called, scripted_project
from helpers.projects import wheelmill
from helpers.waiting import wait_until

FILES = {f"{name}.c": f"int {name}(void) {{ return {n}; }}\n" for n, name in enumerate("abcde")}
# With no external symbol in it, nvcc would name its private kernel after a process id.
TEMPLATES = """namespace { __global__ void add(float* x) { *x += 1; } }
template <int N> void launch(float* x) { add<<<N, 1>>>(x); }
template void launch<2>(float*);
"""
COMPILE = f'for f in *.c; do gcc -fPIC -c "$f"; done; {NVCC} -c kernel.cu; {LINK}'


class Machines:
    """Each call has an empty sccache of its own, and all leave their files in one dist."""

    def __init__(self, folder):
        self.folder = folder
        self.project = folder / "project"

    def run(self, *flags, expect=0, **env):
        env.setdefault("SCCACHE_DIR", str(self.folder / f"sccache-{uuid.uuid4()}"))
        return build(self.project, *flags, expect=expect, **env)

    @property
    def shares(self):
        (cell,) = (self.project / "dist/.shards").glob("*/")
        return cell


@pytest.fixture
def machines(toolbox, tmp_path):
    return Machines(tmp_path)


def test_shards_give_the_bytes_of_a_whole_build_and_a_lost_share_costs_only_time(machines):
    scripted_project(machines.project, COMPILE, FILES | {"kernel.cu": TEMPLATES})
    shards = [machines.run("--shard", f"{number}/3") for number in (1, 2, 3)]
    assert sorted(name for each in shards for name in each.shared) == [*FILES, "kernel.cu"]
    assert all(each.shared and each.status == "shared" for each in shards)
    assert not list((machines.project / "dist").glob("*.whl"))

    # One share is gone, and another is damaged. The dear file is in the third.
    lost, damaged = (n for n, each in enumerate(shards, 1) if "kernel.cu" not in each.shared)
    shutil.rmtree(machines.shares / f"{lost}-of-3")
    entry = min((machines.shares / f"{damaged}-of-3").glob("*-*"))
    entry.write_bytes(entry.read_bytes()[:-1])
    last = machines.run()
    ready = len(FILES) + 1 - len(shards[lost - 1].shared) - 1
    assert f"{ready} of 6 files were ready" in last.said
    assert f"no share {lost}/3" in last.said and "1 of the files" in last.said
    assert called(machines.project, last.path, "api.e()") == "4"
    times = json.loads((machines.project / "dist/.shards/compile-times.json").read_text())
    assert sorted(times["packages"]["scripted"]) == [*FILES, "kernel.cu"]

    assert machines.run("--clean", "--output", "whole").sha256 == last.sha256


@pytest.mark.integration
def test_a_share_of_older_sources_is_not_used(machines):
    scripted_project(machines.project, COMPILE, FILES)
    machines.run("--shard", "1/1")
    (machines.project / "e.c").write_text("int e(void) { return 40; }\n")
    last = machines.run()
    assert "5 of 6 files were ready" in last.said
    assert called(machines.project, last.path, "api.e()") == "40"


@pytest.mark.integration
def test_sources_that_the_build_deletes_or_overwrites_are_compiled_while_it_runs(machines):
    script = (
        "mkdir gone; cd gone; echo 'int z;' > z.c; gcc -fPIC -c z.c -o ../z.o; cd ..; rm -r gone"
    )
    script += '; for v in x y; do echo "int $v;" > v.cc; g++ -fPIC -c v.cc -o $v.o; done'
    scripted_project(machines.project, f"{script}; {COMPILE}", FILES)
    assert "gone/z.c" in machines.run("--shard", "1/1").shared
    assert "9 of 9 files were ready" in machines.run().said


@pytest.mark.integration
def test_a_generator_is_really_built_in_each_shard(machines):
    files = {
        "tools/gen.c": f"/*{' ' * 3000}*/ void say(void);\nint main(void) {{ say(); }}\n",
        "tools/say.c": '#include <stdio.h>\nvoid say(void) { puts("int made(){return 7;}"); }\n',
    }
    script = "cd tools; gcc -c gen.c; gcc -c say.c; ar rc libsay.a say.o; gcc gen.o -L. -lsay; "
    script += f"cd ..; tools/a.out > made.c; {COMPILE}"
    scripted_project(machines.project, script, FILES | files)
    first, second = (machines.run("--shard", f"{number}/2") for number in (1, 2))
    assert set(first.shared) & set(second.shared) == set(files)
    assert not first.problems
    last = machines.run()
    assert "9 of 9 files were ready" in last.said
    assert called(machines.project, last.path, "api.made()") == "7"


@pytest.mark.integration
def test_a_build_that_loads_its_own_library_is_shared_up_to_there(machines):
    load = f"{sys.executable} -c \"import ctypes; ctypes.CDLL('$OUT/libapi.so').a()\""
    scripted_project(machines.project, f"{COMPILE}; {load}", FILES)
    shards = [machines.run("--shard", f"{number}/2") for number in (1, 2)]
    assert "needs a real object" in shards[0].problems[0]
    assert "6 of 6 files were ready" in machines.run().said


@pytest.mark.integration
def test_a_shard_fails_for_its_own_file_alone_and_names_what_cannot_be_shared(machines):
    script = f"gcc -fPIC -c a.c; gcc -fPIC -c b.c; {NVCC} -shared kernel.cu -o $OUT/libapi.so"
    scripted_project(machines.project, script, {"a.c": "int a(void) { return 1 }\n", "b.c": ""})
    axes = ("--cuda", "12.8", "--gpus", "9.0", "--python", PAIR.python, "--json")
    command = [sys.executable, "-m", "wheelmill", "build", ".", *axes, "--shard"]
    ends = [
        subprocess.run([*command, shard], cwd=machines.project, capture_output=True, text=True)
        for shard in ("1/2", "2/2")
    ]
    passed, failed = sorted(ends, key=lambda end: end.returncode)
    assert (passed.returncode, failed.returncode) == (0, 1)
    assert "a.c:1:23: error" in failed.stderr
    assert "sccache cannot keep what is made of kernel.cu" in passed.stderr


@pytest.mark.integration
def test_no_placeholder_reaches_a_wheel_from_a_folder_outside_the_build(machines, tmp_path):
    (outside := tmp_path / "objects").mkdir()
    (outside / "CMakeCache.txt").touch()  # or it would pass for a place of probes
    lazy = f"test -e {outside}/a.o || gcc -fPIC -c a.c -o {outside}/a.o; cp {outside}/a.o ."
    scripted_project(machines.project, f"{lazy}; {NVCC} -c kernel.cu; {LINK}", FILES)
    machines.run("--shard", "1/2")
    assert called(machines.project, machines.run().path, "api.a()") == "0"

    # The script's own copy is out of our sight.
    lazy = f"test -e {outside}/b.o || (gcc -fPIC -c b.c; cp b.o {outside}); cp {outside}/b.o ."
    scripted_project(machines.project, f"{lazy}; {NVCC} -c kernel.cu; {LINK}", FILES)
    machines.run("--shard", "1/2")
    assert "holds a placeholder" in machines.run(expect=1).error

    # A link takes nothing from an archive of placeholders.
    lazy = f"test -e {outside}/c.a || (gcc -fPIC -c c.c; ar rc {outside}/c.a c.o; rm c.o)"
    scripted_project(machines.project, f"{lazy}; {NVCC} -c kernel.cu; {LINK} {outside}/c.a", FILES)
    machines.run("--shard", "1/2")
    assert f"{outside}/c.a holds a placeholder" in machines.run(expect=1).error


@pytest.mark.integration
def test_a_shard_gives_the_callers_variables_to_its_compiles_and_not_to_the_disk(machines):
    script = f"{COMPILE}; test -d ../calls; test -z $(grep -rl $TOKEN ../calls)"
    scripted_project(machines.project, script, {"a.c": "#include <far.h>\n"})
    (headers := machines.folder / "headers").mkdir()
    (headers / "far.h").touch()
    passed = ("--set", "pass-env=TOKEN", "--set", "pass-env=CPATH")
    shard = machines.run("--shard", "1/1", *passed, TOKEN="hunter2hunter2", CPATH=str(headers))
    assert (sorted(shard.shared), shard.problems) == (["a.c", "kernel.cu"], [])
    assert shard.said.count("Compile share") == 1  # no compile had to be tried again


@pytest.mark.integration
def test_relocatable_code_with_no_external_symbol_links_when_it_is_compiled_twice(machines):
    files = {"twice.cu": "#if SIZE > 2\n__global__ void large() {}\n#endif\n"}
    script = f"for n in 1 2; do {NVCC} -dc -DSIZE=$n twice.cu -o $n.o; done; {NVCC} -dc kernel.cu"
    scripted_project(machines.project, f"{script}; {NVCC} -shared *.o -o $OUT/libapi.so", files)
    assert machines.run().sha256 == machines.run("--clean", "--output", "again").sha256


def waiting_project(machines, tmp_path):
    """It compiles two files, and then waits for as long as `hold` exists."""
    hold, reached = tmp_path / "hold", tmp_path / "reached"
    hold.touch()
    wait = f"touch {reached}; while test -e {hold}; do sleep 0.1; done"
    scripted_project(
        machines.project, f"gcc -fPIC -c a.c; gcc -fPIC -c b.c; {wait}; {COMPILE}", FILES
    )
    return hold, reached


@pytest.mark.integration
def test_a_time_limit_ends_with_exit_3_and_another_machine_goes_on(machines, tmp_path):
    hold, _ = waiting_project(machines, tmp_path)
    stopped = machines.run("--time-limit", "25 s", expect=3)
    assert (stopped.status, stopped.path, stopped.error) == ("unfinished", None, None)
    assert re.match(r"2 files done, .*\d+ left, about .* to go\.$", stopped.problems[0])
    assert "Run the same command" in stopped.said
    hold.unlink()
    finished = machines.run("--time-limit", "1h")
    assert (finished.status, finished.cache_hits) == ("built", 2 + 2)  # the script repeats the two
    assert [path.name for path in machines.project.glob("dist/.shards/*")] == ["compile-times.json"]
    assert "was moved to" in machines.run("--time-limit", "0.01s", expect=3).problems[-1]


@pytest.mark.integration
def test_a_killed_build_has_left_the_files_that_it_finished(machines, tmp_path):
    hold, reached = waiting_project(machines, tmp_path)
    axes = ("--cuda", "12.8", "--gpus", "9.0", "--python", PAIR.python, "--time-limit", "1h")
    command = [sys.executable, "-m", "wheelmill", "build", ".", *axes]
    env = os.environ | {"SCCACHE_DIR": str(tmp_path / "first")}
    with subprocess.Popen(command, cwd=machines.project, env=env) as job:
        wait_until(lambda: len(list(machines.project.glob("dist/.shards/*/*/*-*"))) == 2, 120)
        job.send_signal(signal.SIGKILL)
    assert reached.exists()
    hold.unlink()
    assert machines.run().cache_hits == 2 + 2


@pytest.mark.integration
@pytest.mark.parametrize("sample", ["tiny", "mesonic", "plain"])
def test_each_kind_of_backend_is_split(toolbox, sample_project, tmp_path, sample):
    machines = Machines(tmp_path)
    sample_project(sample, machines.project)
    (machines.project / "matrix.yaml").unlink(missing_ok=True)
    count = sum(len(machines.run("--shard", f"{number}/2").shared) for number in (1, 2))
    last = machines.run()
    assert f"{count} of {count} files were ready" in last.said
    assert machines.run("--clean", "--output", "dist/whole").sha256 == last.sha256


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--shard", "5/4"), "from 1 to N"),
        (("--shard", "0/4"), "from 1 to N"),
        (("--shard", ""), "from 1 to N"),
        (("--shard", "1/1000"), "at most 256"),
        (("--time-limit", "5"), "with its unit"),
        (("--shard", "1/2", "--trial"), "has no shards"),
        (("--time-limit", "5h", "--clean"), "would never end"),
    ],
)
def test_bad_flags_are_refused_before_any_work(sample_project, flags, said):
    assert said in wheelmill(sample_project(), "build", *flags, expect=2).stderr
