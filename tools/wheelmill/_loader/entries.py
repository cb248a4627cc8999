"""The files that Python code loads or runs itself, and what has happened by then."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from enum import IntEnum
from fnmatch import fnmatchcase

from wheelmill._targets.libraries import stem
from wheelmill._targets.platform import ANY_PLATFORM
from wheelmill._wheel.facts import (
    ANYTHING,
    LOAD_FLAGS,
    Certainty,
    Facts,
    Step,
    is_for_import,
    module_name,
)
from wheelmill._wheel.requirements import is_familiar

_SCRIPTS = ".data/scripts/"
_SHORTEST_PREFIX = 4


class Reach(IntEnum):
    """How surely importing the package loads a file."""

    NEVER = 0  # a plugin or a helper
    ON_REQUEST = 1  # a module or a command that users ask for, or a library that one loads
    POSSIBLE = 2  # under a condition, or with its failure caught
    LIKELY = 3  # not certain, but the package has nothing else to load
    CERTAIN = 4


_REACH_OF = {
    Certainty.ALWAYS: Reach.CERTAIN,
    Certainty.MAYBE: Reach.LIKELY,
    Certainty.GUARDED: Reach.POSSIBLE,
}


@dataclass(frozen=True)
class Earlier:
    """What the process may have done before a load."""

    paths: frozenset[str] = frozenset()  # the wheel's own files that it loaded
    modules: frozenset[str] = frozenset()  # top-level ones of other distributions
    words: frozenset[str] = frozenset()  # that reached loads of other files, and all loads' flags
    names: frozenset[str] = frozenset()  # of files that it may have loaded in a way not followed
    is_whole: bool = True  # False where code that was not followed runs first

    @property
    def has_strangers(self) -> bool:
        """Whether a package was imported that may load libraries of which we know nothing."""
        return not all(map(is_familiar, self.modules))

    def has_asked_for(self, name: str, folder: str | None) -> bool:
        """By the library's name, or by going through the folder where it lies."""
        if name in self.names or named_by(self.words, [name]):
            return True
        parts = {part for word in self.words for part in word.split("/")}
        return ANYTHING in self.words and file_name(folder or "") in parts - {""}


@dataclass(frozen=True, eq=False)
class Entry:
    path: str
    reach: Reach
    earlier: Earlier
    choice: Step | None = None  # the call that loads just one of several, this one among them


def entries_of(facts: Facts) -> list[Entry]:
    """Each file that the import asks for, and each other that no library of the wheel needs."""
    shared = [library.path for library in facts.libraries if library.role == "shared"]
    shared += [file.path for file in facts.unread if file.is_placeholder]
    programs = [library.path for library in facts.libraries if library.role == "executable"]
    entries = [e for steps in facts.main_traces for e in _follow(facts, steps, shared, programs)]
    # Of a compiled module with no package around it, users are told what to import first.
    bare = {steps[0].path for steps in facts.main_traces}.intersection(shared)
    bare -= {entry.path for entry in entries}
    is_any_seen = bool(entries or bare)
    if bare or any(entry.reach == Reach.CERTAIN for entry in entries):
        entries = [
            replace(e, reach=Reach.POSSIBLE) if e.reach == Reach.LIKELY else e for e in entries
        ]
    for steps in (steps for steps in facts.traces.values() if steps not in facts.main_traces):
        others = _follow(facts, steps, shared, programs)
        entries += (replace(entry, reach=Reach.ON_REQUEST) for entry in others)

    needed = {name for library in facts.libraries for name in library.needed}
    compiled, taken = set(facts.modules.values()), {entry.path for entry in entries}
    roots = [p for p in shared if p not in taken and (p in compiled or file_name(p) not in needed)]
    programs = [path for path in programs if path not in taken]
    reach_of = {p: Reach.ON_REQUEST for p in (*roots, *programs) if p in compiled or _SCRIPTS in p}
    if not is_any_seen:
        reach_of |= _presumed(facts, roots or programs)
    reach_of = {path: reach for path, reach in reach_of.items() if is_for_import(path)}
    reach_of |= dict.fromkeys(bare, Reach.CERTAIN)
    later = _after_import(facts, entries)
    return entries + [Entry(p, reach_of.get(p, Reach.NEVER), later) for p in (*roots, *programs)]


def _follow(
    facts: Facts, steps: Sequence[Step], shared: Sequence[str], programs: Sequence[str]
) -> Iterator[Entry]:
    by_module: dict[str | None, list[str]] = {}
    for path in shared:
        by_module.setdefault(module_name(path), []).append(path)
    own = {name.partition(".")[0] for name in facts.modules}
    unfollowed = _unfollowed_names(facts, steps)
    earlier = Earlier()
    if facts.runs_at_start:
        earlier = Earlier(names=frozenset().union(*unfollowed.values()))
    for step in steps:
        certainty, choice, siblings = step.certainty, None, set()
        if step.kind == "import":
            (module,) = step.words
            source = facts.modules.get(module, "")
            paths = [] if source.endswith(".py") else by_module.get(module, [])
            if "." not in module and module not in own:
                earlier = replace(earlier, modules=earlier.modules | step.words)
            if source in unfollowed:
                earlier = replace(earlier, names=earlier.names | unfollowed[source])
        elif paths := named_by(step.words, programs if step.kind == "run" else shared):
            if not is_plain_choice(step.words, paths):
                certainty = min(certainty, Certainty.MAYBE)
            if ANYTHING in step.words:
                siblings = set(map(file_name, paths))  # a loop may come to them in any order
            else:
                choice = step
        before = replace(earlier, names=earlier.names | siblings) if siblings else earlier
        yield from (Entry(p, _REACH_OF[certainty], before, choice) for p in paths if p != step.path)
        if step.kind == "load":
            is_spent = paths and ANYTHING not in step.words
            words = step.words & LOAD_FLAGS if is_spent else step.words
            earlier = replace(earlier, words=earlier.words | words)
        if paths and step.kind != "run":
            earlier = replace(earlier, paths=earlier.paths.union(paths))


def _unfollowed_names(facts: Facts, steps: Sequence[Step]) -> dict[str, set[str]]:
    """By Python file, the names in it that reach no load that was seen, as through a callback."""
    seen = {file_name(word) for step in steps if step.kind == "load" for word in step.words}
    loading = (file for file in facts.python_files if file.load_words)
    return {file.path: set(map(file_name, file.load_words)) - seen for file in loading}


def _presumed(facts: Facts, paths: Sequence[str]) -> dict[str, Reach]:
    """The import was not seen to load anything, so these are loaded in some other way, or later."""
    steps = [step for steps in facts.main_traces for step in steps]
    imported = {name for step in steps if step.kind == "import" for name in step.words}
    ran = {facts.modules[name] for name in imported & facts.modules.keys()}
    rest = (path for path in facts.modules.values() if path.endswith(".py") and path not in ran)
    if not any(map(is_for_import, rest)):
        return dict.fromkeys(paths, Reach.LIKELY)
    presumed = {}
    # A wheel for every platform cannot be about its libraries.
    if facts.distribution and ANY_PLATFORM not in facts.distribution.platforms:
        words = frozenset().union(*(file.load_words for file in facts.python_files))
        named = paths if len(paths) == 1 else named_by(words, paths)
        presumed = dict.fromkeys(named, Reach.ON_REQUEST)
    names = {file_name(w) for f in facts.python_files if f.path in ran for w in f.load_words}
    return presumed | {path: Reach.LIKELY for path in paths if file_name(path) in names}


def _after_import(facts: Facts, entries: Sequence[Entry]) -> Earlier:
    steps = [step for steps in facts.traces.values() for step in steps]
    own = {name.partition(".")[0] for name in facts.modules}
    tops = {name for step in steps if step.kind == "import" for name in step.words}
    words = [step.words for step in steps if step.kind == "load"]
    words += (file.load_words for file in facts.python_files)
    return Earlier(
        paths=frozenset(entry.path for entry in entries),
        modules=frozenset(name for name in tops - own if "." not in name),
        words=frozenset().union(*words),
        is_whole=False,
    )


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
