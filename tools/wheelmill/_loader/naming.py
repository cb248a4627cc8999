"""Which files the strings that reach a call stand for."""

from collections.abc import Sequence, Set
from fnmatch import fnmatchcase

from wheelmill._targets.libraries import stem
from wheelmill._wheel.facts import ANYTHING, module_name

_SHORTEST_PREFIX = 4


def named_by(words: Set[str], paths: Sequence[str]) -> list[str]:
    """The files that these pieces of a path spell most exactly."""
    names = {file_name(word) for word in words if word != ANYTHING}
    modules = {word for word in words if "." in word}
    if exact := [p for p in paths if file_name(p) in names or module_name(p) in modules]:
        return exact
    stems = {stem(name.partition(".")[0]) for name in names if name.partition(".")[0]}
    patterns = [name for name in names if "*" in name]
    starts = tuple(name for name in names if len(name) >= _SHORTEST_PREFIX)
    return [
        path
        for path in paths
        if stem(file_name(path).partition(".")[0]) in stems
        or file_name(path).startswith(starts)
        or any(fnmatchcase(file_name(path), pattern) for pattern in patterns)
    ]


def is_plain_choice(words: Set[str], paths: Sequence[str]) -> bool:
    """Whether the words leave no doubt that this one file is meant."""
    names = set(map(file_name, words))
    is_other_named = any(".so" in name.removeprefix(".so") for name in names - {"*.so"})
    return len(paths) == 1 and (file_name(paths[0]) in names or not is_other_named)


def file_name(path: str) -> str:
    return path.rpartition("/")[2]
