"""What programs can rely on: commands, flags and JSON keys, seen from outside."""

import re

from helpers.projects import git, wheelmill, wheelmill_json

SM90 = "dist/tiny-1.0.0+cu128.sm90-py3-none-manylinux_2_28_x86_64.whl"
WHOLE = SM90.replace(".sm90", "")
HOPPER = ("--gpus", "H100", "--driver", "570", "--torch", "2.10.0+cu128")
# Each step's name, exit code and words, in an order in which the tiny sample can take them.
_STEPS = (
    ("plan", 0, "plan"),
    ("build", 0, "build", "--all"),
    ("test", 0, "test"),
    ("inspect", 0, "inspect", WHOLE),
    ("verify", 1, "verify", SM90, "--gpus", "8.0"),
    ("verify a folder", 0, "verify", "src"),
    ("slice", 0, "slice", WHOLE, "--gpus", "9.0", "--output", "../sliced"),
    ("diff", 1, "diff", WHOLE, SM90),
    ("publish", 0, "publish", "--upload"),
    ("index", 0, "index", "--output", "site", "--yank", "1.0.0+cu128.sm80"),
    ("doctor", 0, "doctor", SM90, *HOPPER),
    ("doctor with an index", 0, "doctor", "--index", "site", *HOPPER),
    ("cache", 0, "cache"),
    ("lock", 0, "lock"),
    ("schema", 0, "schema"),
    ("init", 0, "init", "--wheelmill", "git+https://example.invalid/wheelmill@v1"),
    ("bad input", 2, "plan", "--matrix", "absent.yaml"),
)
# The keys of these objects are data, not names.
_KEYED_BY_DATA = ("changes", "bytes", "environment")


def flags_by_command(folder):
    commands = re.findall(r"^    (\w+)\s", wheelmill(folder, "--help").stdout, re.MULTILINE)
    return {command: _flags(wheelmill(folder, command, "--help").stdout) for command in commands}


def _flags(text):
    return sorted(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))


def keys_by_step(project, **env):
    """Release the tiny sample, and name each value in the JSON of every command on the way."""
    with (project / "matrix.yaml").open("a") as matrix:
        matrix.write("release: {index: site}\n")
    git(project, "commit", "--all", "--message", "Release")
    git(project, "tag", "v1.0.0")
    return {
        name: sorted(set(_keys(wheelmill_json(project, *words, expect=code, **env), "")))
        for name, code, *words in _STEPS
    }


def _keys(value, path):
    if value is not None:
        kind = "number" if type(value) in (int, float) else type(value).__name__
        yield f"{path}: {kind}"
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            name = f"{path}.{'*' if path.endswith(_KEYED_BY_DATA) else key}"
            yield name
            yield from _keys(item, name)
