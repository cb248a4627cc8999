"""Read a compiler's command line."""

import os
import re

from .gpu_flags import NO_FATBIN_FLAGS

COMPILE_FLAGS = {"-c", "--compile", "-dc", "--device-c"}
_NO_LINK_FLAGS = {*COMPILE_FLAGS, *NO_FATBIN_FLAGS, "-S", "-r", "-dlink", "--device-link"}
_NO_LINK_FLAGS |= {"-lib", "--lib", "-fatbin", "--fatbin"}
_OUTPUT_FLAGS = ("-o", "--output", "--output-file")
_OPTIONS_FILE_FLAGS = ("--options-file", "-optf")


def value_of(flag: str, arguments: list[str]) -> str | None:
    return arguments[arguments.index(flag) + 1] if flag in arguments[:-1] else None


def linked_file(arguments: list[str]) -> str | None:
    """What the call links, if it is a link."""
    words, _ = expanded(arguments)
    if not _NO_LINK_FLAGS.isdisjoint(words):
        return None
    for word, following in zip(words, [*words[1:], None], strict=False):
        if word in _OUTPUT_FLAGS:
            return following
        if found := re.fullmatch(r"(?:--output(?:-file)?=|-o=?)(.+\.so[\d.]*)", word):
            return found[1]
    return None


def expanded(arguments: list[str], depth: int = 8) -> tuple[list[str], list[str]]:
    """The arguments with those that files of options hold, and these files."""
    words, files = [], []
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, _, value = word.partition("=")
        if before in _OPTIONS_FILE_FLAGS or flag in _OPTIONS_FILE_FLAGS:
            names = (value if flag in _OPTIONS_FILE_FLAGS else word).split(",")
        else:
            names = [word[1:]] if word.startswith("@") else []
        names = list(filter(os.path.isfile, names)) if depth else []
        words += [] if names else [word]
        for name in names:
            held, nested = expanded(_words_in(name), depth - 1)
            words += held
            files += [name, *nested]
    return words, files


def named_files(words: list[str]) -> list[str]:
    """The files that are named anywhere, as in -Xptxas=--options-file=FILE, but for outputs."""
    found: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        if before not in (*_OUTPUT_FLAGS, "-MF", "-MT", "-MQ") and not word.startswith("-D"):
            parts = dict.fromkeys([word, *re.split(r"[=,@ ]", word)])
            found += filter(os.path.isfile, parts)
    return found


def _words_in(path: str) -> list[str]:
    import shlex

    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        text = file.read()
    try:
        return shlex.split(text)
    except ValueError:  # an open quote, of which the compiler is the judge
        return text.split()
