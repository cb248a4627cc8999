"""Python files: who parses them, and what following an import makes of odd code."""

import ast

import pytest

from helpers.verdicts import findings
from wheelmill._wheel.read import read_facts

BROKEN = {
    "demo/tabs.py": "if 1:\n        a = 1\n\tb = 2\n",
    "demo/python2.py": "print 'hello'  # noqa",
    "demo/open.py": "# ruff: noqa\nx = (",
    "demo/indent.py": "def f():\nreturn 1",
    "demo/null.py": "x = 1\0",
    "demo/latin.py": b"x = '\xe9'",
    "demo/codec.py": "# coding: nope\nx = 1",
    "demo/later.py": "def first[T, *](x): ...",
}
SOUND = {
    "demo/declared.py": b"# coding: latin-1\nx = '\xe9'",
    "demo/bom.py": b"\xef\xbb\xbfx = 1\r\n",
    "demo/unused.py": "import os",
}


@pytest.mark.parametrize("ahead", [False, True])
def test_much_python_gets_the_same_verdicts_as_little(wheel, ahead):
    few = read_facts(wheel(BROKEN | SOUND)).unparsed()
    assert {file.path for file in few if file.syntax_error} == BROKEN.keys()
    padding = {f"demo/pad{number}.py": "#" * 1_400_000 for number in range(7)}
    assert read_facts(wheel(BROKEN | SOUND | padding), ahead).unparsed() == few


def test_python_is_parsed_only_for_a_question_that_needs_it(wheel, monkeypatch):
    monkeypatch.setattr(ast, "parse", None)
    assert len(read_facts(wheel(BROKEN | {"demo/__init__.py": "x = 1"})).python_files) > len(BROKEN)


@pytest.mark.parametrize(
    "text",
    [
        "import demo\nfrom . import *\nfrom .... import nothing",
        "def f(x):\n return f(x + 'a') + g(x + 'b')\ndef g(x):\n return f(x + 'c')\nf('')",
        "x = " + " + ".join(["'a'"] * 900),
        "import importlib, subprocess\nimportlib.import_module('..' * 9)\nsubprocess.Popen",
        'TEMPLATE = """\ndef kernel():\n' + "  pass\n" * 30 + '"""\nimport os',
        "def long():\n" + "  x = 1 + \\\n2\n" * 30,
    ],
    ids=["cycle", "recursion", "deep", "dynamic", "template", "continued"],
)
def test_odd_code_is_followed_without_a_finding(wheel, text):
    assert findings(wheel({"demo/__init__.py": text})) == ()


def test_lines_keep_their_numbers_past_a_long_function(wheel):
    text = "def long():\n" + "  pass\n" * 30 + "import absent"
    (finding,) = findings(wheel({"demo/__init__.py": text}))
    assert "demo/__init__.py:32 imports absent" in finding.message
