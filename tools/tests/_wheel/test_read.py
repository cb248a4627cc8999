"""Each kind of input, and the refusal of bad ones."""

import contextlib
import random
import struct
import sys
import warnings
import zipfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from helpers.wheelcraft import LIBRARY, make_wheel
from wheelmill._base.errors import InputError
from wheelmill._gate.judge import judge
from wheelmill._gate.terms import Promise
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import Label
from wheelmill._wheel.read import read_facts, read_installed
from wheelmill._wheel.readers import members
from wheelmill._wheel.record import BuildRecord

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(scope="module")
def library(compiler):
    return compiler.library(compiler.cuda("scale", "8.0"), needs=["libcudart.so.12"])


def test_a_wheel_its_folder_and_its_installation_read_alike(wheel, library, tmp_path, monkeypatch):
    record = BuildRecord(Label("cu128.sm80"), Cuda(12, 8), parse_targets("8.0"))
    path = wheel(library, record=record)
    zipfile.ZipFile(path).extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    packed = read_facts(path)
    assert packed.record == record
    assert "libcudart.so.12" in packed.libraries[0].needed
    unpacked = read_facts(tmp_path / "site")
    (tmp_path / "site/neighbour.py").touch()
    by_dist_info = read_facts(tmp_path / "site/demo-1.0.dist-info")
    for facts in (unpacked, by_dist_info, read_installed("demo")):
        assert (facts.libraries, facts.files) == (packed.libraries, packed.files)
        assert (facts.distribution, facts.record) == (packed.distribution, record)


def test_fatbin_hashes_follow_the_device_code_alone(wheel, compiler, library):
    hashes = read_facts(wheel(library)).fatbin_hashes
    relinked = compiler.library(compiler.cuda("scale", "8.0"), rpath="$ORIGIN")
    assert read_facts(wheel(relinked)).fatbin_hashes == hashes
    other = compiler.library(compiler.cuda("shift", "8.0"))
    assert read_facts(wheel(other)).fatbin_hashes[LIBRARY] != hashes[LIBRARY]


def test_each_member_is_inflated_once(wheel, library, monkeypatch):
    opened, unpack = Counter(), members._unpacked_chunks

    def counting(file, entry):
        opened[entry.filename] += 1
        return unpack(file, entry)

    monkeypatch.setattr(members, "_unpacked_chunks", counting)
    path = wheel(library)
    judge(read_facts(path), Promise())
    assert opened == Counter(zipfile.ZipFile(path).namelist())


def test_members_of_many_chunks_arrive_whole(wheel, library):
    noise = random.Random(0).randbytes(3 << 20)
    path = wheel({LIBRARY: library.read_bytes() + noise, "demo/zeros": bytes(9 << 20)})
    facts = read_facts(path)
    assert facts.libraries[0].size == library.stat().st_size + len(noise)
    assert [
        finding for finding in judge(facts, Promise()).findings if finding.check == "record"
    ] == []


def test_the_wheels_code_is_never_run(wheel, tmp_path):
    marker = tmp_path / "ran"
    judge(read_facts(wheel({"demo/__init__.py": f"open({str(marker)!r}, 'w')"})), Promise())
    assert not marker.exists()
    assert "demo" not in sys.modules


def test_what_cannot_be_read_is_listed(wheel):
    files = {"demo/a.so": b"\xcf\xfa\xed\xfe...", "demo/k.ptx": "", "demo/sample": b"\x7fELF\x02"}
    reasons = [file.reason for file in read_facts(wheel(files)).unread]
    assert [reason.split()[1] for reason in reasons] == ["macOS", "device", "corrupt"]


def assert_refused(cli, path, words):
    for command in (("inspect", path), ("verify", path), ("diff", path, path)):
        code, output = cli(*command, "--json")
        assert (code, output["ok"]) == (2, False)
        assert words in output["error"]


def test_what_is_not_a_whole_wheel_is_refused(cli, wheel, library, tmp_path):
    path = wheel(library)
    assert_refused(cli, path.with_name("absent.whl"), "No such file")
    assert_refused(cli, "no-such-distribution", "neither a path nor")
    (tmp_path / "demo.whl").write_bytes(path.read_bytes())
    assert_refused(cli, tmp_path / "demo.whl", "NAME-VERSION-PYTHON-ABI-PLATFORM")
    (tmp_path / "notes.txt").write_text("hello")
    assert_refused(cli, tmp_path / "notes.txt", "Name a wheel")
    for content in (path.read_bytes()[:-100], b"<html>Not found</html>", b""):
        path.write_bytes(content)
        assert_refused(cli, path, "not a complete zip file")


@pytest.mark.parametrize(
    ("member", "words"),
    [
        ("../evil.py", "escapes"),
        ("demo/../../evil.py", "escapes"),
        ("..\\evil.py", "escapes"),
        ("/evil.py", "escapes"),
        ("C:/evil.py", "escapes"),
        ("demo/__init__.py", "duplicate"),
        ("./demo//__init__.py", "duplicate"),
    ],
)
def test_bad_member_paths_are_refused(cli, wheel, member, words):
    path = wheel()
    with zipfile.ZipFile(path, "a") as archive, warnings.catch_warnings(action="ignore"):
        archive.writestr(member, "")
    assert_refused(cli, path, words)


@pytest.mark.parametrize(
    ("size", "words"), [(33 << 30, "limit of 32 GiB"), (10, "more than its stated size")]
)
def test_a_stated_size_is_checked_before_and_while_unpacking(cli, wheel, size, words):
    path = wheel()
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("demo/zeros", bytes(1 << 20))
        archive.getinfo("demo/zeros").file_size = size
    assert_refused(cli, path, words)


def test_too_many_members_are_refused(cli, wheel, monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBERS", 5)
    assert_refused(cli, wheel({"demo/a": "", "demo/b": ""}), "6 members, past the limit of 5")


def test_corrupt_libraries_are_refused(cli, wheel, compiler, library):
    data = library.read_bytes()
    assert_refused(cli, wheel(data[: len(data) // 2]), f"{LIBRARY} is corrupt: it is cut short")
    assert_refused(cli, wheel(bytes(4) + data[4:]), "no ELF or PE header")
    oversized = bytearray(data)
    struct.pack_into("<Q", oversized, data.index(b"\x50\xed\x55\xba") + 8, 1 << 40)
    assert_refused(cli, wheel(bytes(oversized)), "does not fit its section")
    dll = compiler.dll(library).read_bytes()
    assert_refused(cli, wheel({"demo/a.dll": dll[:-2000]}), "a.dll is corrupt")


@seeded
@given(st.data())
def test_no_damage_gets_past_as_a_crash(compiler, library, tmp_path, data):
    whole = make_wheel(tmp_path, {LIBRARY: library})
    original = data.draw(st.sampled_from([library, tmp_path / "a.dll", whole]))
    if not original.exists():
        original.write_bytes(compiler.dll(library).read_bytes())
    content = bytearray(original.read_bytes())
    # Each format keeps its tables at the start and at the end.
    places = st.integers(0, 1500) | st.integers(-2000, -1)
    for index, value in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=6)):
        content[index % len(content)] = value
    damaged = tmp_path / "damaged" / original.name
    damaged.parent.mkdir(exist_ok=True)
    damaged.write_bytes(content)
    with contextlib.suppress(InputError):
        assert isinstance(
            judge(read_facts(damaged), Promise(targets=parse_targets("8.0"))).findings, tuple
        )
