"""What wheelmill tells the code inside a build, and the journal in which that code answers."""

import json
import os
import re
import sys
from typing import Literal, TypedDict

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
    """A code is written as nvcc does, like sm_90a or compute_90, and a GPU like 90."""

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
    """One write to a file opened for appending, which other compilers cannot break up."""
    with open(f"{config['work']}/{JOURNAL_FILE}", "ab", buffering=0) as journal:
        journal.write(f"{json.dumps([kind, text])}\n".encode())


def project_path(path: str, config: Config) -> str:
    return os.path.relpath(os.path.realpath(path), config["project"])


def is_scratch(path: str, config: Config) -> bool:
    """Whether it lies where scripts try things out, and not in a build folder that is there."""
    folder = os.path.dirname(os.path.realpath(path))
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
