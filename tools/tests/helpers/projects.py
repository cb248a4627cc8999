"""Drive wheelmill and git as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[3]
SAMPLES = REPOSITORY / "tools/tests/samples"
WHEELMILL = [sys.executable, "-m", "wheelmill"]
FOR_LINUX = {"core.autocrlf": "false", "core.eol": "lf", "core.symlinks": "true"}
FOR_WINDOWS = {"core.autocrlf": "true", "core.symlinks": "false", "core.filemode": "false"}


def git(folder, *arguments, given=None):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, input=given, check=True, capture_output=True)
    return os.fsdecode(done.stdout)


def commit_files(folder, files, links=(), executable=()):
    """A new repository that holds just these bytes, links and modes, on any system."""
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init")
    links = {name: target.encode() for name, target in dict(links).items()}
    stream = b"commit refs/heads/main\ncommitter test <test@example.invalid> 1700000000 +0000\n"
    stream += b"data 6\nSample\n"
    for name, content in (files | links).items():
        mode = 120000 if name in links else 100755 if name in executable else 100644
        stream += b"M %d inline %s\ndata %d\n%s\n" % (mode, name.encode(), len(content), content)
    git(folder, "fast-import", given=stream)
    git(folder, "checkout", "--force", "main")


def clone(origin, folder, settings):
    options = [f"--config={name}={value}" for name, value in settings.items()]
    git(origin, "clone", *options, origin, folder)
    return folder


def commit_all(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--message", "Sample")


def wheelmill(folder, *arguments, expect=0, **env):
    result = subprocess.run(
        [*WHEELMILL, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in env.items()},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def wheelmill_json(folder, *arguments, **options):
    return json.loads(wheelmill(folder, *arguments, "--json", **options).stdout)


def replace_in(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8", newline="\n")
