"""metadata, record, size and python-source."""

import pytest

from helpers.verdicts import assert_sound, only
from helpers.wheelcraft import LIBRARY, record_hash
from wheelmill._gate.checks import packaging

INFO = "demo-1.0.dist-info"


@pytest.fixture
def package(wheel, compiler):
    library = compiler.library(compiler.cuda("scale", "8.0"))
    return lambda files=(), **options: wheel({LIBRARY: library, **dict(files)}, **options)


def test_the_file_name_and_metadata_differ(package):
    path = package()
    assert_sound(path)
    renamed = path.rename(path.with_name(path.name.replace("1.0", "1.0+cu128")))
    assert "version 1.0+cu128, but METADATA says 1.0" in only("error", "metadata/invalid", renamed)
    renamed = renamed.rename(path.with_name(path.name.replace("demo", "other")))
    assert "named other, but METADATA says demo" in only("error", "metadata/invalid", renamed)


def test_spellings_of_one_name_and_version_agree(package):
    assert_sound(package({f"{INFO}/METADATA": "Name: Demo\nVersion: 1.0.0\n"}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"requires": ["torch>=2.*x"]}, "is not valid"),
        ({"files": {"other-1.0.dist-info/METADATA": ""}}, "2 .dist-info folders"),
        ({"tag": "cp39-cp39-manylinux_2_28_x86_64"}, "for Python 3.9, but requires >=3.10"),
    ],
)
def test_metadata_that_installers_refuse(package, options, words):
    assert words in only("error", "metadata/invalid", package(**options))


def test_a_wheel_retagged_by_renaming(package):
    path = package()
    renamed = path.rename(path.with_name(path.name.replace("2_28", "2_34")))
    only("warning", "metadata/tags", renamed)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda files: files.update({"demo/a.py": b"x = 2"}), "wrong hash or size for demo/a.py"),
        (lambda files: files.update({"demo/b.py": b""}), "does not list demo/b.py"),
        (lambda files: files.pop("demo/a.py"), "not there: demo/a.py"),
        (lambda files: files.pop(f"{INFO}/RECORD"), "RECORD is missing"),
    ],
)
def test_a_stale_record(package, edit, words):
    assert_sound(package({"demo/a.py": "x = 1"}))
    code = "record/missing" if words.startswith("RECORD") else "record/mismatch"
    assert words in only("error", code, package({"demo/a.py": "x = 1"}, edit=edit))


def test_record_may_use_a_stronger_hash_but_no_weaker(package):
    def rehashed(algorithm):
        def edit(files):
            old, new = (record_hash(b"", name).encode() for name in ("sha256", algorithm))
            files[f"{INFO}/RECORD"] = files[f"{INFO}/RECORD"].replace(old, new)

        return package(edit=edit)

    assert_sound(rehashed("sha512"))
    only("error", "record/mismatch", rehashed("md5"))


def test_the_size_budget(package, monkeypatch):
    path = package()
    size = path.stat().st_size
    assert_sound(path, size_budget=size)
    assert f"largest file is {LIBRARY}" in only("error", "size/over", path, size_budget=size - 1)
    monkeypatch.setattr(packaging, "PYPI_MAX_SIZE", 100)
    assert "PyPI" in only("warning", "size/over", path)
    assert_sound(package(version="1.0+cu128"))


def test_a_tab_error(package):
    assert_sound(package({"demo/ops.py": "if 1:\n\ta = 1\n\tb = 2\n"}))
    broken = "if 1:\n        a = 1\n\tb = 2\n"
    assert "TabError on line 3" in only(
        "error", "python-source/syntax", package({"demo/ops.py": broken})
    )
    only("warning", "python-source/syntax", package({"demo/templates/ops.py": broken}))


def test_syntax_that_a_later_python_may_accept(package):
    newer = "def first[T](x: T) -> T: ?"
    only("warning", "python-source/syntax", package({"demo/only_new.py": newer}))
    only("warning", "python-source/syntax", package({"demo/__init__.py": newer}, python=">=3.99"))
    only("error", "python-source/syntax", package({"demo/__init__.py": newer}))
    only("error", "python-source/syntax", package({"demo/ops.py": "def broken(:"}))


def test_an_import_that_no_dependency_provides(package):
    files = {"demo/__init__.py": "from . import ops", "demo/ops.py": "import os\nimport einops.x"}
    assert_sound(package(files, requires=["einops"]))
    message = only("error", "python-source/dependency", package(files, requires=["torch"]))
    assert "demo/ops.py:2 imports einops" in message
    only("unknown", "python-source/dependency", package(files, requires=["unfamiliar"]))
    only("unknown", "python-source/dependency", package(files, requires=['einops; extra == "e"']))


@pytest.mark.parametrize(
    ("files", "requires"),
    [
        ({"demo/__init__.py": "try:\n  import absent\nexcept ImportError:\n  pass"}, []),
        ({"demo/__init__.py": "def f():\n  import absent"}, []),
        ({"demo/__init__.py": "import typing\nif typing.TYPE_CHECKING:\n  import absent"}, []),
        ({"demo/integration.py": "import absent"}, []),
        ({"demo/__init__.py": "import yaml, PIL, triton"}, ["PyYAML", "pillow", "torch"]),
        ({"demo/__init__.py": "import beside", "demo-1.0.data/purelib/beside.py": ""}, []),
    ],
)
def test_guarded_lazy_and_renamed_imports_are_fine(package, files, requires):
    assert_sound(package(files, requires=requires))


def test_a_subpackage_was_left_out(package):
    init = {"demo/__init__.py": "from .ops.fused import f"}
    assert_sound(package({**init, "demo/ops/fused.py": ""}))
    assert "demo.ops, which is not in" in only("error", "python-source/module", package(init))
