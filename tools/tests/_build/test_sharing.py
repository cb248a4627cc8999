"""What one compile reuses of another, with real compilers, Pythons and sccache."""

import pytest

from wheelmill._base.calls import Reporter
from wheelmill._base.files import code_digest, sha256_file
from wheelmill._build.compile.journal import Journal

OLD, NEW = "3.10", "3.14"
KERNEL = "__global__ void kernel(long* x) { *x = VALUE; }\nint host() { return 1; }\n"


def test_a_source_without_python_is_compiled_once_beside_each_pythons_torch(bench):
    compiled = []
    for python in (OLD, NEW):
        (include := bench.outside / python / "torch/include").mkdir(parents=True)
        (include / "value.h").write_text("#define VALUE 1\nconst char* place = __FILE__;\n")
        files, torch = {"a.cu": f"#include <value.h>\n{KERNEL}"}, str(bench.outside / python)
        compiled.append(bench.run(f"nvcc -I{include} -c a.cu", files, python=python, torch=torch))
    assert compiled[0].misses
    assert not compiled[1].misses
    assert compiled[0].made == compiled[1].made


def test_a_compile_is_kept_however_its_options_are_spelled(bench):
    flags = "-diag-suppress 20012,186 -Xfatbin -compress-all -opt-info=inline --pre-include v.h"
    flags += " --generate-dependencies-with-compile --dependency-output rules --define-macro N=2"
    files = {"a.cu": KERNEL, "v.h": "#define VALUE N\n"}
    first, again = (bench.run(f"nvcc {flags} -c a.cu", files) for _ in range(2))
    assert [(f.is_kept, f.seconds) for f in again.journal.finished] == [(True, None)]
    assert "v.h" in (bench.work / "src/rules").read_text()
    assert first.made == again.made


def test_a_compile_that_sccache_refuses_is_not_taken_for_kept(bench):
    (finished,) = bench.run("g++ -fno-profile-use -c a.cpp", {"a.cpp": "int a;"}).journal.finished
    assert finished.seconds and not finished.is_kept


def test_a_source_with_python_is_compiled_for_each(bench):
    files = {"a.cpp": "#include <Python.h>\nlong value() { return sizeof(PyTypeObject); }\n"}
    old, new = (bench.run("g++ -c a.cpp", files, python=python) for python in (OLD, NEW))
    assert old.made != new.made


def test_an_error_is_shown_once(bench):
    files = {"a.cpp": "int value = missing;\n"}
    assert bench.run("g++ -c a.cpp", files, status=1).said.count("'missing' was not") == 1


def test_the_cache_key_holds_every_kind_of_file(tmp_path):
    keys = set()
    for text in ("old", "new"):
        (tmp_path / "part.cpp").write_text(text)
        keys.add(code_digest.__wrapped__(str(tmp_path)))
    assert len(keys) == 2


def test_a_clean_compile_reuses_nothing(bench):
    first, clean = (
        bench.run("nvcc -DVALUE=1 -c a.cu", {"a.cu": KERNEL}, is_clean=True) for _ in range(2)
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
        compiled = bench.run(command, files)
        assert word.encode() in compiled.made
        assert compiled.outside == {str(path): sha256_file(path)}
        made.append(compiled.made)
    assert made[0] != made[1]


def test_a_link_reports_the_library_that_it_found(bench):
    (library := bench.outside / "libfound.a").write_bytes(b"!<arch>\n")
    linked = bench.run(f"g++ -shared -L{bench.outside} -lfound a.cpp", {"a.cpp": ""})
    assert linked.outside == {str(library): sha256_file(library)}


def test_a_file_that_changed_during_the_build_matches_nothing(tmp_path):
    journal = Journal("sample", Reporter())
    for line in ("aa /one file", "bb /changed", "cc /changed"):
        journal.add("outside", line)
    journal.write(tmp_path)
    (journal := Journal("sample", Reporter())).read(tmp_path)
    assert journal.outside_files == {"/one file": "aa", "/changed": ""}


@slow
def test_a_variable_for_one_of_nvccs_steps_gives_new_bytes(bench):
    files = {"a.cu": KERNEL}
    usual, other = (
        bench.run("nvcc -DVALUE=1 -c a.cu", files, env=env) for env in ({}, {"PTXAS_FLAGS": "-O0"})
    )
    assert usual.made != other.made


def test_a_variable_in_a_macro_is_expanded_as_nvcc_does(bench):
    files = {"a.cpp": "int value = NUMBER;"}
    for number in "12":
        made = bench.run("nvcc -DNUMBER=$N -c a.cpp", files, env={"N": number}).made
        assert made == bench.run(f"nvcc -DNUMBER={number} -c a.cpp", files).made


def test_make_rules_name_a_header_as_the_source_does(bench):
    headers = ["made.h", "inc/near.h", f"{bench.work}/src/far/far.h"]
    text = '#include "made.h"\n#include <near.h>\n#include <far.h>\n'
    files = {"a.cpp": text, "made.h": "", "inc/near.h": "", "far/far.h": ""}
    bench.run(f"nvcc -MD -MF rules -Iinc -I{bench.work}/src/far -c a.cpp", files)
    assert set(headers) <= set((bench.work / "src/rules").read_text().split())
    said = bench.run("nvcc -MD -MF nowhere/rules -c b.cpp", {"b.cpp": ""}, status=1).said
    assert "nowhere/rules" in said and "Traceback" not in said
