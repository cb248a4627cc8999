"""git.exe for wine. It runs Linux's git with the settings of Git for Windows, and translates paths.

Windows' Python runs this at each call of git, so it imports little, and not pathlib.
"""

import ctypes
import os
import sys

# What Git for Windows is installed with, and what it finds out about the disk at each `git init`.
_INSTALLED = b"[core]\nautocrlf = true\n"
_PROBED = "'core.symlinks=false' 'core.filemode=false'"
# With no such word, git reads no input, and a wait for its end might last for ever.
_READS_INPUT = {"-", "--stdin", "--index-info", "--batch", "--batch-check", "apply", "mktree"}

assert sys.platform == "win32"
_unix_name = ctypes.CDLL("kernel32").wine_get_unix_file_name
_unix_name.restype = ctypes.c_char_p
_DRIVES = {"C:": _unix_name("C:\\").decode().partition("/dosdevices/")[0] + "/drive_c", "Z:": ""}


def for_linux(word: str) -> str:
    option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    path = value.removeprefix("file:///").replace("\\", "/")
    if path[2:3] == "/" and path[:2].upper() in _DRIVES:
        scheme = "file://" if value.startswith("file:///") else ""
        return option + equals + scheme + _DRIVES[path[:2].upper()] + path[2:]
    is_relative_path = "\\" in value[1:] and os.path.isdir(path.partition("/")[0])
    return option + equals + path if is_relative_path else word


def for_windows(line: bytes) -> bytes:
    for drive, folder in _DRIVES.items():
        if line.startswith(f"{folder}/".encode()):
            return drive.encode() + line.removeprefix(folder.encode())
    return line


def linked_repository(folder: str) -> dict[str, str]:
    """Linux's git cannot follow a .git file that holds a Windows path."""
    while not os.path.exists(link := os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return {}
    if os.path.isdir(link):
        return {}
    with open(link, encoding="utf-8") as file:
        target = file.read().removeprefix("gitdir: ").strip()
    return {"GIT_DIR": target, "GIT_WORK_TREE": folder} if target[1:2] == ":" else {}


def environment(words: list[str], settings: str) -> dict[str, str]:
    given = {name: text for name, text in os.environ.items() if name.startswith("GIT_")}
    if "GIT_DIR" not in given and not {"clone", "init"} & {*words}:
        given |= linked_repository(
            os.path.abspath(words[words.index("-C") + 1] if "-C" in words else ".")
        )
    given = {"GIT_CONFIG_SYSTEM": settings, "HOME": os.environ.get("USERPROFILE", "C:/"), **given}
    translated = {
        name: "/dev/null" if text == os.devnull else ":".join(map(for_linux, text.split(";")))
        for name, text in given.items()
    }
    return translated | {"GIT_CONFIG_PARAMETERS": _PROBED}


def main() -> int:
    words = sys.argv[1:]
    stem = os.path.join("C:\\windows\\temp", f"git-{os.urandom(8).hex()}")
    files = {name: f"{stem}.{name}" for name in ("config", "in", "out", "err")}
    given = sys.stdin.buffer.read() if _READS_INPUT & {*words} else b""
    for name, content in (("config", _INSTALLED), ("in", given)):
        with open(files[name], "wb") as file:
            file.write(content)
    # Wine's pipes are none of Linux's, so the three streams go through files.
    script = 'exec <"$1" >"$2" 2>"$3" && cd "$4" && shift 4 && exec env "$@"'
    places = map(for_linux, (files["in"], files["out"], files["err"], os.getcwd()))
    variables = (f"{name}={text}" for name, text in environment(words, files["config"]).items())
    command = ["/bin/sh", "-c", script, "sh", *places, *variables, "git", *map(for_linux, words)]
    arguments = (ctypes.c_char_p * (len(command) + 1))(*map(os.fsencode, command))
    status: int = ctypes.CDLL("ntdll")["__wine_unix_spawnvp"](arguments, True)
    for name, stream in (("out", sys.stdout), ("err", sys.stderr)):
        with open(files[name], "rb") as file:
            stream.buffer.writelines(map(for_windows, file) if "rev-parse" in words else file)
    for path in files.values():
        os.remove(path)
    return status
