"""Linux's half of bridge.c: run git with the settings of Git for Windows, and translate paths.

It starts at each call of git, so it imports only `os` and `sys`.
"""

import os
import sys

DRIVES = {"C:": os.path.realpath(os.environ["WINEPREFIX"]) + "/drive_c", "Z:": ""}
INSTALLED = os.path.splitext(__file__)[0] + ".config"
# What Git for Windows finds out about the disk at each `git init`.
PROBED = "'core.symlinks=false' 'core.filemode=false'"


def for_linux(word: str) -> str:
    option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    path = value.removeprefix("file:///").replace("\\", "/")
    if path[2:3] == "/" and path[:2].upper() in DRIVES:
        scheme = "file://" if value.startswith("file:///") else ""
        return option + equals + scheme + DRIVES[path[:2].upper()] + path[2:]
    is_relative_path = "\\" in value[1:] and os.path.isdir(path.partition("/")[0])
    return option + equals + path if is_relative_path else word


def for_windows(line: bytes) -> bytes:
    for drive, folder in DRIVES.items():
        if line.startswith(os.fsencode(f"{folder}/")):
            return drive.encode() + line.removeprefix(os.fsencode(folder))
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
    return {"GIT_DIR": for_linux(target), "GIT_WORK_TREE": folder} if target[1:2] == ":" else {}


def environment(variables: dict[str, str], words: list[str]) -> dict[str, str]:
    env = {"PATH": os.defpath, "GIT_CONFIG_SYSTEM": INSTALLED, "GIT_CONFIG_PARAMETERS": PROBED}
    env["HOME"] = for_linux(variables.get("HOME") or variables.get("USERPROFILE", "C:/"))
    for name, text in variables.items():
        if name.startswith("GIT_"):
            env[name] = os.devnull if text == "nul" else ":".join(map(for_linux, text.split(";")))
    if "GIT_DIR" not in env and not {"clone", "init"} & {*words}:
        start = words[words.index("-C") + 1] if "-C" in words else "."
        env |= linked_repository(os.path.abspath(start))
    return env


def main(stem: str) -> int:
    with open(f"{stem}.request", encoding="utf-16-le", errors="surrogatepass", newline="") as file:
        folder, *texts = file.read().split("\0")[:-1]
    os.chdir(for_linux(folder))
    end = texts.index("")
    variables = dict(text.partition("=")[::2] for text in texts[:end])
    words = list(map(for_linux, texts[end + 1 :]))
    written = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    for number, kind in enumerate(("in", "out", "err")):
        os.dup2(os.open(f"{stem}.{kind}", written if number else os.O_RDONLY), number)
    git = os.posix_spawnp("git", ["git", *words], environment(variables, words))
    status = os.waitstatus_to_exitcode(os.waitpid(git, 0)[1])
    if "rev-parse" in words:
        with open(f"{stem}.out", "r+b") as output:
            lines = list(map(for_windows, output))
            output.seek(0)
            output.writelines(lines)
            output.truncate()
    return status


if __name__ == "__main__":
    sys.exit(main(f"{DRIVES['C:']}/windows/temp/git-{sys.argv[1]}"))
