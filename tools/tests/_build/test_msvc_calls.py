"""The shim's reading of cl, link and lib, on calls as setuptools, torch and CMake write them."""

import pytest

from wheelmill._payloads.compiler_shim.msvc import read_call


def read(line):
    tool, *words = line.split()
    call = read_call(tool, words, {})
    assert call.words({}) == words, "the real program must get the call as it was given"
    return call


@pytest.mark.parametrize(
    ("line", "phase", "sources", "output"),
    [
        ("cl /c /nologo /O2 /GL /MD -Iinc /EHsc /Tpa.cpp /Fob/a.obj", "object", "a.cpp", "b/a.obj"),
        ("cl /showIncludes /MT /MP -I inc -c a.cpp /Foa.o /std:c++17", "object", "a.cpp", "a.o"),
        ("cl /nologo /TP /external:I inc /Fo: b.obj /Fdb/ /FS -c a.cc", "object", "a.cc", "b.obj"),
        ("cl /c /Tc table.inc /FI first.cpp /Fob", "object", "table.inc", "b.obj"),
        ("cl /LD a.c /link /LIBPATH:lib /OUT:Lib.pyd z.lib", "link", "a.c", "Lib.pyd"),
        ("cl /LD a.c b.c", "link", "a.c b.c", "a.dll"),
        ("cl /Feb/ a.c", "link", "a.c", "b/a.exe"),
        ("link /nologo /DLL /EXPORT:PyInit__C a.obj /OUT:p/_C.pyd", "link", "", "p/_C.pyd"),
        ("lib /nologo /machine:x64 /out:v.lib a.obj", "partial-link", "", "v.lib"),
        ("link /lib a.obj", "partial-link", "", "a.lib"),
    ],
)
def test_what_a_call_makes(line, phase, sources, output):
    call = read(line)
    assert (call.phase, call.sources, call.output) == (phase, sources.split(), output)


@pytest.mark.parametrize(
    ("line", "phase"), [("cl", "question"), ("link /?", "question"), ("cl /EP a.c", "text")]
)
def test_calls_that_make_no_file(line, phase):
    assert read(line).phase == phase


def test_msvcs_options_are_not_taken_for_gccs():
    assert not read("cl /c /MD /MT /MP /showIncludes /openmp a.c").has("MD", "MT", "MP", "o")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "utf-8"])
def test_a_response_file(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    text = '"my dir\\a.obj" b\\ü.obj\r\n/LIBPATH:"c d\\\\" /out:"e f.dll"'
    (tmp_path / "rsp").write_text(text, encoding)
    call = read("link /dll @rsp")
    assert call.values("") == ["my dir\\a.obj", "b\\ü.obj"]
    assert (call.values("L"), call.output, call.option_files) == (["c d\\"], "e f.dll", ("rsp",))
