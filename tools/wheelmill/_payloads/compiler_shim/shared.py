"""What wheelmill tells the code inside a build, and the journal in which that code answers."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Literal, NoReturn, TypedDict

ON_WINDOWS = sys.platform == "win32"
CONFIG_FILE, JOURNAL_FILE = "inside.json", "journal"
# The kinds of line in the journal, besides each adjustment's name.
LINKED, KEPT, WIDENED, LONE_CODE = "linked", "kept", "widened", "lone-code"
OUTSIDE, READ, PLANNED, MADE, FAILED = "outside", "read", "planned", "made", "failed"
ASKED, CALLED, REHEARSED, NAMES_GPUS = "asked", "called", "rehearsed", "names-gpus"
NOT_UNDERSTOOD, GENERATED, RAN, LEFT_OUT = "not-understood", "generated", "ran", "left-out"
LINKS, MISSING, PROBED = "links", "missing", "probed"
TRIED, TRIAL_FAILED = "tried", "trial-failed"
LISTED, JOINED, TIMED, SHARE_FAILED = "listed", "joined", "timed", "share-failed"
CPU_ONLY = "error: wheelmill stopped this build, which has no CUDA source."
ASKS_FOR_A_GPU = "wheelmill stopped this build, to learn whether that GPU decides what it makes."
SECONDS_BETWEEN_LOOKS = 0.02
# On Windows, the port of wheelmill's sccache. A project's own must not find that server, which
# would call the shim, and the shim the server.
SCCACHE_PORT = "WHEELMILL_SCCACHE_PORT"

# How far a rehearsal follows each compile: to its name, its arguments, its headers or its
# preprocessed text.
Depth = Literal["name", "arguments", "headers", "text"]
# What a rehearsal really compiles: its first CUDA file, or also all that comes before that.
Trial = Literal["first", "up-to-first"]


class DeclaredException(TypedDict):
    source: str | None  # a glob
    codes: list[str]
    gpus: list[str]  # all that those codes run on


class Share(TypedDict):
    """The compiles that really run in a shard's rehearsal, by their identities."""

    own: list[str]  # for sccache to keep. The build still gets placeholders
    needed: list[str]  # those of the programs that the build runs


class Config(TypedDict):
    """A code is written as nvcc does, like sm_90a or compute_90, and a GPU like 90.

    A path has forward slashes, on Windows too.
    """

    tools: dict[str, str]  # the CPU wheel has no nvcc
    nvcc_options: dict[str, tuple[str, bool]]  # by spelling: its name, and whether it has a value
    sccache: str
    cross_runtime: str
    cuda_target: str
    cxx_runtime: str  # the folder that goes first on the linker's path
    link_flags: list[str]
    work: str
    project: str
    cache: str
    torch: str  # its site-packages
    off: list[str]  # adjustments
    codes: list[str]
    gpus: list[str]  # in the order of torch's devices
    reach: dict[str, list[str]]  # the GPUs that each architecture with a suffix runs on
    exceptions: list[DeclaredException]
    cxx_standard: int | None
    debug_symbols: bool
    expects_kernels: bool
    is_clean: bool
    may_ask: bool  # whether the build goes on once its script asks torch about a GPU
    rehearsal: Depth | None
    trial: Trial | None
    share: Share | None
    jobs: int
    cpu_baseline: str | None


def read_config() -> Config:
    with open(f"{os.path.dirname(__file__)}/{CONFIG_FILE}", encoding="utf-8") as file:
        config: Config = json.load(file)
    return config


def report(config: Config, kind: str, text: str) -> None:
    """On Windows, two that append at once would write over each other."""
    path = f"{config['work']}/{JOURNAL_FILE}"
    with locked(f"{path}.lock"), open(path, "ab", buffering=0) as journal:
        journal.write(f"{json.dumps([kind, text])}\n".encode())


def try_to_lock(file: IO[bytes]) -> bool:
    """Until it is closed, so a process that dies gives its own back."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextmanager
def locked(path: str) -> Iterator[None]:
    with open(path, "ab") as file:
        if sys.platform == "win32":
            while not try_to_lock(file):  # its own wait is for whole seconds, and gives up
                time.sleep(SECONDS_BETWEEN_LOOKS)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def become(command: list[str]) -> NoReturn:
    """On Windows, exec would not wait for the program, or pass on its status."""
    if ON_WINDOWS:
        import subprocess

        sys.exit(subprocess.call(command, close_fds=False))
    os.execvp(command[0], command)


def called_as() -> str:
    name = os.path.basename(sys.argv[0])
    return name.lower().removesuffix(".exe") if ON_WINDOWS else name


def as_text(data: bytes) -> str:
    """It loses no byte, in whatever code page a Windows program wrote them."""
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def real_path(path: str) -> str:
    return os.path.realpath(path).replace(os.sep, "/")


def project_path(path: str, config: Config) -> str:
    try:
        return os.path.relpath(real_path(path), config["project"]).replace(os.sep, "/")
    except ValueError:  # it is on another drive
        return real_path(path)


def is_scratch(path: str, config: Config) -> bool:
    """Whether it lies where scripts try things out, and not in a build folder that is there."""
    if path.lower() == os.devnull:
        return True
    folder = os.path.dirname(real_path(path))
    if folder.startswith(config["work"]) and not folder.startswith(f"{config['work']}/tmp"):
        return False
    while re.match(rf"({re.escape(config['work'])}|/var)?/tmp(/|$)|/dev$", folder):
        if any(os.path.exists(f"{folder}/{name}") for name in ("CMakeCache.txt", "build.ninja")):
            return False
        if os.path.basename(folder) in ("tmp", "dev"):
            return True
        folder = os.path.dirname(folder)
    return False


def note_cuda_source(config: Config) -> None:
    open(f"{config['work']}/has-cuda", "w").close()


def is_first_to(deed: str, config: Config) -> bool:
    """True for just one of all the processes of a build."""
    try:
        open(f"{config['work']}/{deed}", "x").close()
    except FileExistsError:
        return False
    return True


def report_links(words: str, config: Config) -> None:
    for name in set(re.findall(r"(?:^|\s)-l(?!:)([\w+-]+)|/lib([\w+-]+)\.so\b", words)):
        report(config, LINKS, "".join(name))


def may_be_cpu_only(config: Config) -> bool:
    is_checked = config["expects_kernels"] and "early-stop" not in config["off"]
    return is_checked and not os.path.exists(f"{config['work']}/has-cuda")


def note_question(config: Config) -> None:
    """A script that chooses for one GPU may leave out what the wheel's others need."""
    report(config, ASKED, "")
    if not config["may_ask"]:
        is_first_to(ASKED, config)
        print(ASKS_FOR_A_GPU, file=sys.stderr, flush=True)
        os._exit(1)  # past any `except` of the script's
