"""A clone that git has converted for Windows gives the sources that Linux gets."""

import pytest

from helpers.projects import FOR_LINUX, FOR_WINDOWS, clone, commit_files, git
from wheelmill._base.cache import Cache
from wheelmill._base.calls import Reporter
from wheelmill._build.sources.fetch import fetch
from wheelmill._project.schema import PackageEntry
from wheelmill._project.snapshot import Tree, frozen, read_source, read_whole
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox

PLAIN = {
    "pyproject.toml": b'[project]\nname = "demo"\nversion = "1"\n',
    ".gitattributes": b"*.bat text eol=crlf\n*.raw -text\n*.c text\n",
    "a.py": b"a\nb\n",
    "a.c": b"a\nb\n",
    "a.raw": b"a\nb\n",
    "crlf.txt": b"a\r\nb\r\n",
    "mixed.txt": b"a\r\nb\n",
    "binary": b"\0\r\n\n",
    "data/inner.txt": b"inner\n",
    "run.sh": b"true\n",
}
LINKS = {"LICENSE": "a.py", "docs/data": "../data", "chain": "docs/data/inner.txt"}
BROKEN = {"nowhere": "absent", "data/up": "..", "loop": "loop"}
ON_LINUX = PLAIN | {
    "make.bat": b"a\r\n",
    "LICENSE": PLAIN["a.py"],
    **dict.fromkeys(("docs/data/inner.txt", "chain"), b"inner\n"),
}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origin")
    commit_files(folder, PLAIN | {"make.bat": b"a\n"}, links=LINKS | BROKEN, executable=["run.sh"])
    return folder


@pytest.fixture
def converted(origin, tmp_path):
    return clone(origin, tmp_path / "converted", FOR_WINDOWS)


def taken(folder):
    return frozen(Tree(folder), Cache(folder.parent / "cache", Reporter())).snapshot


def bytes_of(snapshot):
    return {name: (snapshot.folder / name).read_bytes() for name in snapshot.files}


def test_line_ends_links_and_modes_are_those_in_git(converted, tmp_path):
    assert (converted / "a.py").read_bytes() == b"a\r\nb\r\n"
    assert (converted / "LICENSE").read_bytes() == b"a.py"
    (converted / "run.sh").chmod(0o644)
    snapshot = taken(converted)
    assert bytes_of(snapshot) == ON_LINUX
    assert [name for name, (mode, _) in snapshot.contents.items() if mode == 0o755] == ["run.sh"]
    assert not snapshot.commit.dirty
    snapshot.copy_to(tmp_path / "src")
    snapshot.history.attach(tmp_path / "src", tmp_path / "git")
    assert git(tmp_path / "src", "status", "--porcelain", "--", "a.py", "a.c", "LICENSE") == ""


@pytest.mark.usefixtures("symlinks")
def test_a_locks_hash_is_the_same(origin, converted, tmp_path):
    plain = clone(origin, tmp_path / "plain", FOR_LINUX)
    assert read_source(converted, ()).sha256 == read_source(plain, ()).sha256
    assert read_whole(converted, is_checkout=True).sha256 == read_whole(plain).sha256


def test_edits_count_as_a_commit_would_store_them(converted):
    edits = {"a.py": b"c\r\nd\n", "new.py": b"e\r\n", "crlf.txt": b"f\r\n", "a.raw": b"g\r\n"}
    for name, content in edits.items():
        (converted / name).write_bytes(content)
    snapshot = taken(converted)
    stored = {"a.py": b"c\nd\n", "LICENSE": b"c\nd\n", "new.py": b"e\n"}
    assert bytes_of(snapshot) == ON_LINUX | edits | stored
    assert snapshot.commit.dirty


def test_where_git_converts_nothing_new_line_ends_are_an_edit(origin, tmp_path):
    plain = clone(origin, tmp_path / "plain", {"core.autocrlf": "false", "core.eol": "crlf"})
    (plain / "a.py").write_bytes(b"a\r\nb\r\n")
    found = bytes_of(taken(plain))
    assert (found["a.py"], found["a.c"]) == (b"a\r\nb\r\n", b"a\nb\n")


def test_a_submodule_is_converted_by_its_own_settings(origin, tmp_path):
    commit_files(outer := tmp_path / "outer", {"setup.py": b"\n"})
    clone(origin, outer / "inner", FOR_WINDOWS)
    git(outer, "add", "inner")
    git(outer, "config", "core.autocrlf", "true")
    assert bytes_of(taken(outer))["inner/a.py"] == b"a\nb\n"


def test_a_recipe_has_the_same_hashes(tmp_path):
    files = {
        "demo/setup.py": b"old\n",
        "a.patch": b"--- a/setup.py\n+++ b/setup.py\n@@ -1 +1 @@\n-old\n+new\n",
        "extra/a.h": b"a\n",
        "lone.h": b"b\n",
    }
    commit_files(tmp_path / "farm", files)
    extras = {"more": "./extra", "lone.h": "./lone.h"}
    entry = {"path": "demo", "patches": "a.patch", "extra-sources": extras}
    made = []
    for name, settings in (("plain", FOR_LINUX), ("converted", FOR_WINDOWS)):
        root = clone(tmp_path / "farm", tmp_path / name, settings)
        toolbox = Toolbox(load_settings(root), None, Reporter())
        tree = fetch(PackageEntry.model_validate(entry), root, toolbox)
        made.append((tree.recipe, bytes_of(tree.snapshot)))
    assert b"\r\n" in (root / "a.patch").read_bytes()
    assert made[0] == made[1]
    assert made[1][1] == {"setup.py": b"new\n", "more/a.h": b"a\n", "lone.h": b"b\n"}
