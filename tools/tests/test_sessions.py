import re
import subprocess
import sys

NOXFILE = "from wheelmill.sessions import add_sessions\nadd_sessions()\n"


def nox(folder, matrix, *arguments):
    (folder / "noxfile.py").write_text(NOXFILE)
    (folder / "matrix.yaml").write_text(matrix)
    command = [sys.executable, "-m", "nox", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_each_cuda_version_gets_a_session(tmp_path):
    listed = nox(tmp_path, "cuda: [12.9, 13.0]", "--list").stdout
    assert re.findall(r"(?m)^- (\S+) ->", listed) == [
        "plan",
        "build-cu129",
        "build-cu130",
        "build-pypi",
        "test-wheels",
        "release",
        "publish-wheels",
        "index-wheels",
        "confirm-index",
    ]


def test_arguments_reach_wheelmill(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "a"\nversion = "1"\n')
    matrix = "packages: .\ncuda: 12.8\ngpus: {sm90: 9.0}\n"
    result = nox(tmp_path, matrix, "-s", "build-cu128", "--", "--variant", "sm9")
    assert result.returncode == 1
    assert "Did you mean 'sm90'?" in result.stderr


def test_a_build_that_runs_out_of_time_keeps_its_exit_status(tmp_path):
    (tmp_path / "wheelmill.py").write_text("raise SystemExit(3)")  # `python -m` finds it first
    (tmp_path / "noxfile.py").write_text(NOXFILE)
    (tmp_path / "matrix.yaml").write_text("cuda: 12.8")
    command = [sys.executable, "-P", "-m", "nox", "-s", "build-cu128"]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == 3


def test_a_broken_matrix_gives_its_line_and_no_traceback(tmp_path):
    result = nox(tmp_path, "packages: .\ncuda: [12.8\n", "--list")
    assert result.returncode == 2
    assert result.stderr.startswith("error: matrix.yaml:3:")
