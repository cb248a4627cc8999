"""Drive wheelmill and git as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[3]
SAMPLES = REPOSITORY / "tools/tests/samples"
WHEELMILL = [sys.executable, "-m", "wheelmill"]


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def commit_all(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--message", "Sample")


def wheelmill(folder, *arguments, expect=0, **env):
    result = subprocess.run(
        [*WHEELMILL, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in env.items()},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def wheelmill_json(folder, *arguments, **options):
    return json.loads(wheelmill(folder, *arguments, "--json", **options).stdout)


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
