"""The public API, as a user's program sees it."""

import asyncio
import dataclasses
import json
import pickle
import subprocess
import sys
import typing
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import wheelmill
from helpers.pages import blocks_of
from helpers.projects import REPOSITORY, wheelmill_json
from wheelmill._base.environment import named_env, redacted
from wheelmill._base.errors import ErrorCode
from wheelmill._cli.app import COMMANDS

BROKEN = {"demo/__init__.py": "import absent"}
# It has no `if __name__`, so a library that imported it again would print twice.
OBSERVER = """
import atexit, gc, json, os, signal, sys, threading, warnings
import psutil, wheelmill

def state():
    handlers = [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]
    return {
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "variables": dict(os.environ), "folder": os.getcwd(), "signals": handlers,
        "threads": threading.active_count(), "children": len(psutil.Process().children()),
        "files": psutil.Process().num_fds() if os.name == "posix" else None,
    }

before, seen = state(), set()
gc.callbacks.append(lambda *_: seen.add("collected"))
wheel, matrix = sys.argv[1:]
wheelmill.inspect(wheel), wheelmill.diff(wheel, wheel), wheelmill.doctor(wheel)
wheelmill.Project.open(matrix).plan()
wheelmill.index(os.path.dirname(wheel), output="site")
seen.clear()
wheelmill.verify(wheel)
print(json.dumps([before, state(), len(seen)]))
"""


def test_each_command_has_a_call_of_its_name():
    for name in COMMANDS:
        assert (name in wheelmill.__all__) != hasattr(wheelmill.Project, name), name
    assert all(getattr(wheelmill, name) for name in wheelmill.__all__)


def test_a_result_is_what_the_command_prints(wheel, tmp_path):
    path, site = wheel(BROKEN), tmp_path / "site"
    matrix = REPOSITORY / "matrix.yaml"
    choosing = ("doctor", "--index", site, "--gpus", "none", "--platform", "linux-x86_64")
    cases = [
        (wheelmill.verify(path, gpus=["8.0", "9.0"]), 1, "verify", path, "--gpus", "8.0;9.0"),
        (wheelmill.inspect(path), 0, "inspect", path),
        (wheelmill.diff(path, path), 0, "diff", path, path),
        (wheelmill.doctor(path, gpus="H100"), 1, "doctor", path, "--gpus", "H100"),
        (wheelmill.index(path.parent, output=site), 0, "index", path.parent, "--output", site),
        (wheelmill.doctor(index=site, gpus="none", platform="linux-x86_64"), 0, *choosing),
        (wheelmill.Project.open(matrix).plan(), 0, "plan", "--matrix", matrix),
    ]
    for result, status, *words in cases:
        assert result.to_json() == wheelmill_json(tmp_path, *words, expect=status)
        assert {"schema", *vars(result)} == result.to_json().keys()
        assert pickle.loads(pickle.dumps(result)) == result
        with pytest.raises(dataclasses.FrozenInstanceError):
            result.ok = True


def test_a_call_leaves_the_process_as_it_was(wheel, tmp_path):
    much = {f"demo/part{number}.py": "x = [1, 2, 3]\n" * 50_000 for number in range(4)}
    code = "".join(f"def f{number}(): return [{number}]\n" for number in range(2000))
    (script := tmp_path / "observer.py").write_text(OBSERVER)
    command = [sys.executable, script, wheel(much | {"demo/__init__.py": code})]
    done = subprocess.run(
        [*command, REPOSITORY / "matrix.yaml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    before, after, collections = json.loads(done.stdout)
    assert after == before
    assert collections


def test_calls_run_side_by_side(wheel):
    warns = {f"demo/part{number}.py": "x = '\\d'\n" * 500 for number in range(50)}
    paths = [wheel(warns | BROKEN if number % 2 else warns) for number in range(8)]
    warnings.simplefilter("error")
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert [result.ok for result in pool.map(wheelmill.verify, paths)] == [True, False] * 4
    assert warnings.filters == filters


def test_a_secret_is_kept_from_errors_and_forgotten_with_the_call(monkeypatch):
    from wheelmill._base.calls import public

    @public
    def failing():
        raise wheelmill.StepError(f"It said {named_env(['MINE'])['MINE']}")

    monkeypatch.setenv("MINE", "a long secret")
    with pytest.raises(wheelmill.StepError, match=r"It said \$MINE"):
        failing()
    assert redacted("a long secret") == "a long secret"


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda path: wheelmill.verify(path, gpus="9"), "bad-gpu"),
        (lambda path: wheelmill.verify(path, gpus=9.0), "bad-usage"),
        (lambda path: wheelmill.verify([path]), "bad-usage"),
        (lambda path: wheelmill.verify(path, driver=["535"]), "bad-usage"),
        (lambda path: wheelmill.verify(path, matrix=""), "bad-usage"),
        (lambda path: wheelmill.cache("", prune=True, older_than=10**5), "unknown-name"),
        (lambda path: wheelmill.cache([","], prune=True, older_than=10**5), "unknown-name"),
        (lambda path: wheelmill.schema(path / "a.json"), "cannot-write"),
        (lambda path: wheelmill.verify(), "no-wheels"),
        (lambda path: wheelmill.verify(path.with_name("absent.whl")), "cannot-read"),
        (lambda path: wheelmill.doctor(torch=2.10), "bad-usage"),
        (lambda path: wheelmill.slice(path, "9.0"), "nothing-to-slice"),
        (lambda path: wheelmill.Project.open(path.parent / "absent.yaml"), "cannot-read"),
        (lambda path: wheelmill.Project.without_matrix().plan(), "bad-usage"),
        (lambda path: wheelmill.Project.without_matrix().build(scope="some"), "bad-usage"),
    ],
)
def test_bad_input_raises_with_its_code(wheel, call, code):
    with pytest.raises(wheelmill.InputError) as caught:
        call(wheel())
    assert caught.value.code == pickle.loads(pickle.dumps(caught.value)).code == code


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("cuda: 12.8\ngpus: 9", "bad-gpu"),
        ("cuda: 12.7\ngpus: 9.0", "bad-cuda"),
        ("cuda: 12.8", "missing-key"),
        ("cuda: 12.8\ngpus: 9.0\nglibk: 2.28", "unknown-key"),
        ("cuda: [12.8\ngpus: 9.0", "bad-syntax"),
        ("cuda: 12.8\ngpus: 9.0", "not-a-project"),
    ],
)
def test_a_code_reaches_the_user_from_deep_in_a_matrix(cli, tmp_path, lines, code):
    (matrix := tmp_path / "matrix.yaml").write_text(f"packages: .\n{lines}")
    assert cli("plan", "--matrix", matrix, "--json")[1]["code"] == code
    assert cli("plan", "--matrix", matrix)[1].endswith(f" [{code}]\n")


def test_every_error_code_is_explained():
    page = (REPOSITORY / "docs/reference/errors.md").read_text().partition("| Code |")[2]
    cells = (row.split("|")[1] for row in page.splitlines() if row.startswith("| `"))
    listed = [code.strip("` ") for cell in cells for code in cell.split(",")]
    assert sorted(listed) == sorted(typing.get_args(ErrorCode))


@pytest.mark.parametrize(
    ("line", "is_waived"),
    [
        ('code = "python-source/dependency"', True),
        ('check = "python-source"', True),
        ('code = "python-source/syntax"', False),
    ],
)
def test_a_waiver_takes_a_code(wheel, tmp_path, line, is_waived):
    (config := tmp_path / "a.toml").write_text(f'[[tool.wheelmill.waivers]]\n{line}\nreason = "x"')
    result = wheelmill.verify(wheel(BROKEN), config=config)
    assert (result.ok, [each.reason for each in result.waived]) == (is_waived, ["x"] * is_waived)
    standing = [] if is_waived else ["python-source/dependency", "hygiene/stale-waiver"]
    assert [finding.code for finding in result.findings] == standing


def test_two_wheels_of_one_name_are_told_apart(wheel):
    result = wheelmill.verify(wheel(), broken := wheel(BROKEN))
    assert [each.ok for each in result.wheels] == [True, False]
    assert [finding.wheel for finding in result.findings] == [str(broken)]


def test_a_project_is_read_anew_and_from_where_it_was_opened(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "a"\nversion = "1"')
    (matrix := tmp_path / "matrix.yaml").write_text("packages: .\ncuda: 12.8\ngpus: 9.0")
    monkeypatch.chdir(tmp_path)
    project = wheelmill.Project.open()
    source = wheelmill.Project.of_source(".", cuda="12.8", gpus="9.0")
    matrix.write_text("packages: .\ncuda: 13.0\ngpus: 9.0")
    monkeypatch.chdir(REPOSITORY)
    assert [each.cuda for each in project.plan().variants] == ["13.0"]
    assert [each.package for each in source.plan().variants] == ["a"]


@pytest.mark.usefixtures("toolbox")
def test_a_lock_is_solved_inside_a_running_event_loop(sample_project):
    folder = sample_project()
    (folder / "wheelmill.lock").unlink()

    async def as_in_a_notebook():
        return wheelmill.Project.open(folder / "matrix.yaml").lock()

    assert set(asyncio.run(as_in_a_notebook()).changes.values()) == {"added"}


@pytest.mark.usefixtures("toolbox")
def test_the_script_in_the_manual_plans_builds_and_verifies(sample_project):
    script, printed = (block.text for block in blocks_of(REPOSITORY / "docs/guides/api.md"))
    folder = sample_project()
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.strip()) == (0, printed.strip()), done.stderr
    (built,) = folder.glob("dist/*.whl")
    assert any(name.endswith(".so") for name in zipfile.ZipFile(built).namelist())
