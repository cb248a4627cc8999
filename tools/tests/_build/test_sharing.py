"""What one compile reuses of another, with real compilers, Pythons and sccache."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from wheelmill._base.files import empty_folder, sha256_file
from wheelmill._base.reporter import Reporter
from wheelmill._build import sccache
from wheelmill._build.journal import Journal
from wheelmill._build.stand_ins import install_stand_ins

OLD, NEW = "3.10", "3.14"
KERNEL = "__global__ void kernel(long* x) { *x = VALUE; }\nint host() { return 1; }\n"


class Bench:
    """A work folder that is laid out anew for each call, and a compile cache that lasts."""

    def __init__(self, workshop, toolchain, folder, client_env):
        self.workshop, self.toolchain, self.client_env = workshop, toolchain, client_env
        self.work, self.outside = folder / "work", empty_folder(folder / "outside")
        self.sccache = toolchain.prefix / "bin/sccache"

    def run(self, python, command, files, *, status=0, **changes):
        work, toolchain = empty_folder(self.work), self.toolchain
        tools, project = work / "cuda/bin", work / "src"
        for folder in (tools, project, work / "tmp"):
            folder.mkdir(parents=True)
        (tools / "as").symlink_to(toolchain.tool("as"))
        for name, text in files.items():
            (project / name).write_text(text)
        compilers = {"gcc": toolchain.cc, "g++": toolchain.cxx, "nvcc": toolchain.nvcc}
        config = {
            "tools": {name: str(path) for name, path in compilers.items()},
            **{"work": str(work), "project": str(project), "cache": str(self.workshop.cache.root)},
            **{"sccache": str(self.sccache), "cross_runtime": "", "link_flags": [], "off": []},
            **{"codes": ["sm_90"], "gpus": ["90"], "reach": {}, "exceptions": []},
            **{"torch_folders": [], "stand_ins": []},
            **dict.fromkeys(("cxx_standard", "debug_symbols", "expects_kernels", "is_clean")),
        }
        backend = SimpleNamespace(workshop=self.workshop, setup=SimpleNamespace(python=python))
        install_stand_ins(tools, config | changes, backend)
        include = self.workshop.python(python).parents[1] / f"include/python{python}"
        env = self.client_env | {"PATH": f"{tools}:/usr/bin:/bin", "TMPDIR": str(work / "tmp")}
        self._ask("--zero-stats")
        words = [*command.split(), f"-I{include}", "-o", "out"]
        done = subprocess.run(words, cwd=project, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        stats = json.loads(self._ask("--show-stats", "--stats-format=json"))["stats"]
        journal = Journal("sample", Reporter())
        journal.read(work)
        return SimpleNamespace(
            made=None if status else (project / "out").read_bytes(),
            said=done.stderr,
            misses=stats["cache_misses"]["counts"],
            outside=journal.outside_files,
        )

    def both(self, command, text, **changes):
        files = {command.split()[-1]: text}
        return [self.run(python, command, files, **changes) for python in (OLD, NEW)]

    def _ask(self, *arguments):
        return subprocess.check_output([self.sccache, *arguments], env=self.client_env)


@pytest.fixture
def bench(workshop, toolchain_for, tmp_path):
    toolchain, store = toolchain_for("12.8"), {"SCCACHE_DIR": str(tmp_path / "sccache")}
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    with sccache.serve(toolchain.prefix / "bin/sccache", env, store, Reporter()) as client_env:
        yield Bench(workshop, toolchain, tmp_path, dict(client_env))


def test_a_source_that_only_includes_python_is_compiled_once(bench):
    files = {"a.cpp": '#include <Python.h>\nint size() { return strlen("PyObject"); }\n'}
    before, since = "-Wno-unused-result -DNDEBUG -fwrapv -O2", "-fno-strict-overflow -DNDEBUG -O2"
    old = bench.run(OLD, f"g++ {before} -MMD -MF old.d -c a.cpp", files)
    new = bench.run(NEW, f"g++ {since} -MMD -MF new.d -c a.cpp", files)
    assert "Python.h" in (bench.work / "src/new.d").read_text()
    alone = bench.run(NEW, f"g++ {since} -c a.cpp", files, sccache="")
    assert old.misses
    assert not new.misses
    assert old.made == new.made == alone.made


def test_a_kernel_beside_python_is_compiled_once(bench):
    text = f"#include <Python.h>\n{KERNEL}"
    old, new = bench.both("nvcc -DVALUE=1 -c a.cu", text)
    assert old.misses
    assert not new.misses
    assert old.made == new.made


@pytest.mark.parametrize(
    "value",
    [
        "PY_VERSION_HEX",
        "sizeof(PyTypeObject)",
        "(Py_INCREF((PyObject*)x), 0)",
        # No name of Python's gives this one away, so a compile fails first.
        "sizeof(struct _typeobject)",
    ],
)
def test_host_code_that_differs_by_python_is_what_a_plain_compile_gives(bench, value):
    text = f"#include <Python.h>\nlong value(void* x) {{ return {value}; }}\n"
    shared = bench.both("g++ -O2 -c a.cpp", text)
    plain = bench.both("g++ -O2 -c a.cpp", text, sccache="", off=["python-headers"])
    assert shared[0].made != shared[1].made
    assert [each.made for each in shared] == [each.made for each in plain]


@pytest.mark.integration
@pytest.mark.parametrize("value", ["PY_VERSION_HEX", "sizeof(PyTypeObject)"])
@pytest.mark.parametrize(
    "choice",
    [
        "#define VALUE {}",
        "#if __CUDA_ARCH__ == 800\n#define VALUE {}\n#else\n#define VALUE 0\n#endif",
        # Here no line depends on both the GPU and the Python.
        "#if __CUDA_ARCH__ == 800\nconstexpr bool is_old = true;\n#else\n"
        "constexpr bool is_old = false;\n#endif\n#define VALUE (is_old ? {} : 0)",
    ],
    ids=["each GPU", "one GPU", "one GPU by a constant"],
)
def test_device_code_that_differs_by_python_is_what_a_plain_compile_gives(bench, value, choice):
    text, codes = f"#include <Python.h>\n{choice.format(value)}\n{KERNEL}", ["sm_80", "sm_90"]
    old, new = bench.both("nvcc -c a.cu", text, codes=codes)
    off = {"codes": codes, "sccache": "", "off": ["python-headers"]}
    plain = bench.run(NEW, "nvcc -c a.cu", {"a.cu": text}, **off)
    assert code_of(bench, old) != code_of(bench, new) == code_of(bench, plain)


def code_of(bench, compiled):
    (path := bench.work / "object.o").write_bytes(compiled.made)
    return subprocess.check_output([bench.toolchain.prefix / "bin/cuobjdump", "-elf", path])


def test_an_error_is_shown_once_and_as_the_plain_compile_gives_it(bench):
    files = {"a.cpp": "#include <Python.h>\nint value = missing;\n"}
    assert bench.run(NEW, "g++ -c a.cpp", files, status=1).said.count("'missing' was not") == 1


def test_a_raw_string_that_looks_preprocessed_is_kept(bench):
    text = '\n# 1 "/include/python3.14/x.h" 1\nkept\n# 2 "a.cpp" 2\n'
    files = {"a.cpp": f'#include <Python.h>\nconst char* text = R"({text})";\n'}
    assert text.encode() in bench.run(NEW, "g++ -c a.cpp", files).made


def test_a_source_outside_the_project_is_compiled_once_and_reported(bench):
    (source := bench.outside / "a.cpp").write_text("#include <Python.h>\nint value = 1;\n")
    old, new = (bench.run(python, f"g++ -c {source}", {}) for python in (OLD, NEW))
    assert old.misses
    assert not new.misses
    assert new.outside == {str(source): sha256_file(source)}


def test_a_clean_compile_reuses_nothing(bench):
    first, clean = (
        bench.run(NEW, "nvcc -DVALUE=1 -c a.cu", {"a.cu": KERNEL}, is_clean=True) for _ in range(2)
    )
    assert first.misses == clean.misses != {}


TEXT = "const char* text = WORD;\nint host() { return 1; }\n"
DEFINE = '#define WORD "{}"\n'
slow = pytest.mark.integration


@pytest.mark.parametrize(
    ("command", "source", "content"),
    [
        ("g++ -c a.cpp", 'asm(".incbin \\"FILE\\"");', "{}"),
        ("gcc -c a.c", 'asm(".inc" "lude \\"FILE\\"");', '.ascii "{}"\n'),
        ("gcc -c a.S", '.incbin "FILE"\n', "{}"),
        ("g++ -flto -fPIC -shared a.cpp", 'asm(".incbin \\"FILE\\"");', "{}"),
        ("g++ -MMD -isystem FOLDER -c a.cpp", f"#include <read>\n{TEXT}", DEFINE),
        ("g++ -include FILE -c a.cpp", TEXT, DEFINE),
        ("g++ @FILE -c a.cpp", TEXT, "-DWORD='\"{}\"'"),
        ("g++ -Wa,@FILE -c a.cpp", "", "--defsym {}=1"),
        pytest.param("nvcc -c a.cu", 'asm(".incbin \\"FILE\\"");', "{}", marks=slow),
        pytest.param("nvcc -c a.cu", f'#include "FILE"\n{TEXT}', DEFINE, marks=slow),
        pytest.param("nvcc --options-file FILE -c a.cu", "int WORD;", "-DWORD={}", marks=slow),
        pytest.param(
            "nvcc -Xptxas=--options-file=FILE -c a.cu",
            'extern "C" { __global__ void first_word() {} __global__ void other_word() {} }',
            "--entry {}",
            marks=slow,
        ),
    ],
)
def test_a_changed_file_gives_new_bytes_and_is_reported(bench, command, source, content):
    path, made = bench.outside / "read", []
    command = command.replace("FILE", str(path)).replace("FOLDER", str(bench.outside))
    files = {command.split()[-1]: source.replace("FILE", str(path))}
    for word in ("first_word", "other_word"):
        path.write_text(content.format(word))
        compiled = bench.run(NEW, command, files)
        assert word.encode() in compiled.made
        assert compiled.outside == {str(path): sha256_file(path)}
        made.append(compiled.made)
    assert made[0] != made[1]


def test_a_link_reports_the_library_that_it_found(bench):
    (library := bench.outside / "libfound.a").write_bytes(b"!<arch>\n")
    linked = bench.run(NEW, f"g++ -shared -L{bench.outside} -lfound a.cpp", {"a.cpp": ""})
    assert linked.outside == {str(library): sha256_file(library)}


def test_a_file_that_changed_during_the_build_matches_nothing(tmp_path):
    journal = Journal("sample", Reporter())
    for line in ("aa /one file", "bb /changed", "cc /changed"):
        journal.add("outside", line)
    journal.write(tmp_path)
    (journal := Journal("sample", Reporter())).read(tmp_path)
    assert journal.outside_files == {"/one file": "aa", "/changed": ""}
