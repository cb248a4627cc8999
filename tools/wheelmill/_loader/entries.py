"""The files that Python code loads or runs itself, and what has happened by then."""

import posixpath
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from enum import IntEnum
from fnmatch import fnmatchcase

from wheelmill._targets.libraries import stem
from wheelmill._targets.platform import ANY_PLATFORM
from wheelmill._wheel.facts import (
    ANYTHING,
    GLOBAL_SCOPE,
    HERE,
    LOAD_FLAGS,
    ON_PATH,
    OWN_SEARCH,
    Certainty,
    Facts,
    Step,
    installed_path,
    is_for_import,
    module_name,
)
from wheelmill._wheel.requirements import is_familiar

_SCRIPTS = ".data/scripts/"
_SHORTEST_PREFIX = 4
_NAMED_PATTERN = re.compile(r"\w[\w*+-]+\.(so|dll)\b")
LIBRARY_ENDING = re.compile(r"\.(so[.\d*]*|dll|pyd|dylib)$", re.IGNORECASE)


class Reach(IntEnum):
    """How surely importing the package loads a file."""

    NEVER = 0  # a plugin or a helper that no Python code names
    ON_REQUEST = 1  # a module or a command that users ask for, or a library that one loads
    OPTIONAL = 2  # its failure is caught, and the package goes on
    UNKNOWN = 3  # under a condition, or in a way that was not followed
    LIKELY = 4  # the same, but the package has nothing else that it always loads
    CERTAIN = 5


_REACH_OF = {
    Certainty.ALWAYS: Reach.CERTAIN,
    Certainty.MAYBE: Reach.UNKNOWN,
    Certainty.GUARDED: Reach.OPTIONAL,
}


@dataclass(frozen=True)
class Earlier:
    """What the process may have done before a load."""

    paths: frozenset[str] = frozenset()  # the wheel's own files that it loaded
    shared: frozenset[str] = frozenset()  # those of them whose symbols are there for all
    modules: frozenset[str] = frozenset()  # top-level ones of other distributions
    words: frozenset[str] = frozenset()  # that reached loads of other files, with their flags
    folders: frozenset[str] = frozenset()  # the wheel's that it added to the search for DLLs
    names: frozenset[str] = frozenset()  # of files that it may have loaded in a way not followed
    loaders: frozenset[str] = frozenset()  # modules whose own function it called to load
    is_whole: bool = True  # False where code that was not followed runs first

    @property
    def has_strangers(self) -> bool:
        """Whether a package was imported that may load libraries of which we know nothing."""
        return not all(map(is_familiar, self.modules))

    @property
    def is_open_ended(self) -> bool:
        return ANYTHING in self.words

    def has_asked_for(self, name: str, folder: str | None) -> bool:
        """By the library's name, or by going through the folder where it lies."""
        is_in_folder = self.is_open_ended and file_name(folder or "") in _parts(self.words)
        return is_in_folder or bool(named_by(self.words, [name]))


@dataclass(frozen=True, eq=False)
class Entry:
    path: str
    reach: Reach
    earlier: Earlier
    step: Step | None = None  # none if no code was seen to load it


def entries_of(facts: Facts) -> list[Entry]:
    """Each file that the import asks for, and each other that no library of the wheel needs."""
    shared = loadable_paths(facts)
    programs = [library.path for library in facts.libraries if library.role == "executable"]
    entries: list[Entry] = []
    afters = []
    for module, steps in facts.traces.items():
        found, after = _follow(facts, steps, shared, programs)
        is_main = module in facts.main_modules
        entries += (e if is_main else replace(e, reach=Reach.ON_REQUEST) for e in found)
        afters.append(after)
    # Of a compiled module with no package around it, users are told what to import first.
    bare = {steps[0].path for steps in facts.main_traces}.intersection(shared)
    bare -= {entry.path for entry in entries if entry.reach > Reach.ON_REQUEST}

    needed = {_spelled(name) for library in facts.libraries for name in library.needed}
    compiled, taken = set(facts.modules.values()), {entry.path for entry in entries} - bare
    roots = [p for p in shared if p in compiled or _spelled(file_name(p)) not in needed]
    roots, programs = ([p for p in paths if p not in taken] for paths in (roots, programs))
    reach_of = {p: Reach.ON_REQUEST for p in (*roots, *programs) if p in compiled or _SCRIPTS in p}
    if not bare and all(entry.reach == Reach.ON_REQUEST for entry in entries):
        reach_of |= _presumed(facts, roots or programs)
    reach_of = {path: reach for path, reach in reach_of.items() if is_for_import(path)}
    reach_of |= dict.fromkeys(bare, Reach.CERTAIN)
    later = _after_import(facts, afters)
    return entries + [Entry(p, reach_of.get(p, Reach.NEVER), later) for p in (*roots, *programs)]


def loadable_paths(facts: Facts) -> list[str]:
    paths = [library.path for library in facts.libraries if library.role == "shared"]
    return paths + [file.path for file in facts.unread if file.is_placeholder]


def _spelled(name: str) -> str:
    return name.lower() if name.lower().endswith(".dll") else name


def _follow(
    facts: Facts, steps: Sequence[Step], shared: Sequence[str], programs: Sequence[str]
) -> tuple[list[Entry], Earlier]:
    by_module: dict[str | None, list[str]] = {}
    for path in shared:
        by_module.setdefault(module_name(path), []).append(path)
    own = {name.partition(".")[0] for name in facts.modules}
    own_folders = {part for path in shared for part in installed_path(path).split("/")[:-1]}
    unfollowed = _unfollowed_names(facts, steps)
    entries: list[Entry] = []
    earlier, on_path = Earlier(), set[str]()
    if facts.runs_at_start:
        earlier = Earlier(names=frozenset().union(*unfollowed.values()))
    for step in steps:
        certainty, words, paths = step.certainty, step.words, []
        # Such a path leads nowhere but to the wheel's own folders.
        stays_inside = HERE in words and _folder_names(words) <= own_folders
        if step.kind == "import":
            (module,) = words
            source = facts.modules.get(module, "")
            paths = [] if source.endswith(".py") else by_module.get(module, [])
            if "." not in module and module not in own:
                earlier = replace(earlier, modules=earlier.modules | words)
            if source in unfollowed:
                earlier = replace(earlier, names=earlier.names | unfollowed[source])
        elif step.kind == "search" and ON_PATH in words:
            on_path.update(map(_folder, _in_folders(step, shared)))
        elif step.kind == "search":
            own_paths = _in_folders(step, shared) if HERE in words else []
            folders = set(map(_folder, own_paths))
            named = words if HERE in words else words - own_folders
            opened = set() if stays_inside else {ANYTHING, *named}
            earlier = replace(
                earlier, folders=earlier.folders | folders, words=earlier.words | opened
            )
        else:
            paths = files_of(step, programs if step.kind == "run" else shared)
            if paths and not _is_plain_choice(words, paths):
                certainty = min(certainty, Certainty.MAYBE)
        # A loop may come to them in any order.
        siblings = set(map(file_name, paths)) if len(paths) > 1 else set()
        before = replace(earlier, names=earlier.names | siblings) if siblings else earlier
        if OWN_SEARCH in words:
            # Most of its values search PATH, and not the added folders. Which it has is not known.
            hidden = (file_name(p).lower() for p in shared if _folder(p) in earlier.folders)
            before = replace(before, folders=frozenset(on_path), names=before.names.union(hidden))
        entries += (Entry(p, _REACH_OF[certainty], before, step) for p in paths if p != step.path)
        if paths and step.kind != "run":
            is_shared = GLOBAL_SCOPE in (earlier.words if step.kind == "import" else words)
            for_all = earlier.shared.union(paths if is_shared else ())
            earlier = replace(earlier, paths=earlier.paths.union(paths), shared=for_all)
        if step.kind == "load":
            is_spent = paths and (stays_inside or ANYTHING not in words)
            others = set() if is_spent and stays_inside else words - {*map(file_name, paths)}
            kept = {word for word in others if not is_spent or LIBRARY_ENDING.search(word)}
            loaders = earlier.loaders.union(filter(None, [step.owner]))
            earlier = replace(earlier, words=earlier.words | kept, loaders=loaders)
    return entries, earlier


def _unfollowed_names(facts: Facts, steps: Sequence[Step]) -> dict[str, set[str]]:
    """By Python file, the names in it that reach no load that was seen, as through a callback."""
    seen = {file_name(word) for step in steps if step.kind == "load" for word in step.words}
    loading = (file for file in facts.python_files if file.load_words)
    return {file.path: set(map(file_name, file.load_words)) - seen for file in loading}


def _presumed(facts: Facts, paths: Sequence[str]) -> dict[str, Reach]:
    """The import was not seen to load anything, so these are loaded in some other way, or later."""
    rest = (p for p in facts.modules.values() if p.endswith(".py") and p not in facts.run_by_import)
    if not any(map(is_for_import, rest)):
        return dict.fromkeys(paths, Reach.LIKELY)
    return dict.fromkeys(paths if len(paths) == 1 and _is_native(facts) else (), Reach.ON_REQUEST)


def _is_native(facts: Facts) -> bool:
    """A wheel for every platform cannot be about its libraries."""
    return bool(facts.distribution and ANY_PLATFORM not in facts.distribution.platforms)


def _after_import(facts: Facts, afters: Sequence[Earlier]) -> Earlier:
    def union(field: str) -> frozenset[str]:
        return frozenset().union(*(getattr(after, field) for after in afters))

    named = frozenset().union(*(file.load_words for file in facts.python_files))
    fields = {field: union(field) for field in ("paths", "shared", "modules", "folders", "loaders")}
    return Earlier(**fields, words=union("words") | named, is_whole=False)


def reach_by_mentions(entry: Entry, facts: Facts) -> Reach:
    """That no code was seen to load a file proves nothing. What all of its Python says does."""
    if entry.step or entry.reach >= Reach.LIKELY or not is_for_import(entry.path):
        return entry.reach
    is_module = entry.path in facts.modules.values()
    name = file_name(entry.path).partition(".")[0]
    mentions = [mention for mention in facts.mentions(name) if is_for_import(mention.path)]
    unguarded = [mention for mention in mentions if not mention.is_guarded]
    if any(m.path in facts.run_by_import and m.users & facts.run_by_import for m in unguarded):
        return Reach.UNKNOWN
    if mentions and not unguarded:
        return Reach.OPTIONAL
    if not is_module and LIBRARY_ENDING.search(entry.path) and any(_blind_loads(facts)):
        return Reach.UNKNOWN
    return Reach.ON_REQUEST if mentions and _is_native(facts) else entry.reach


def _blind_loads(facts: Facts) -> Iterator[Step]:
    """Unguarded ones whose file cannot be told, and may be any of the wheel's."""
    paths = loadable_paths(facts)
    for step in (step for steps in facts.main_traces for step in steps):
        is_unguarded = step.kind == "load" and step.certainty > Certainty.GUARDED
        is_vague = HERE in step.words or step.words <= {ANYTHING, *LOAD_FLAGS}
        if is_unguarded and is_vague and step.words - LOAD_FLAGS and not files_of(step, paths):
            yield step


def files_of(step: Step, paths: Sequence[str]) -> list[str]:
    """Those that a load or a run may mean."""
    named = named_by(step.words, paths)
    if ANYTHING not in step.words and not any("*" in word for word in step.words):
        return [path for path in named if _is_in_spelled_folder(step, path)] or named
    beside = _in_folders(step, paths)
    # A pattern that starts with a name is about other files, if it fits none of these.
    is_for_others = HERE not in step.words and any(map(_NAMED_PATTERN.match, step.words))
    return [path for path in named if path in beside] or named or ([] if is_for_others else beside)


def _is_in_spelled_folder(step: Step, path: str) -> bool:
    """Its words name each folder on the way from the Python file, and none that is off it."""
    own, home = _parts({_folder(path)}), _parts({_folder(step.path)})
    return HERE in step.words and own - home <= _folder_names(step.words) <= own


def doubt_on_path(step: Step, paths: Sequence[str]) -> str | None:
    """Why a load may not come to the file that it seems to mean, as a clause."""
    meant = files_of(step, paths)
    if not meant or any("*" in word for word in step.words):
        return None
    if step.is_literal:
        return f"by a name that does not lead to {meant[0]}"
    names = {file_name(word) for word in step.words if _NAMED_PATTERN.fullmatch(file_name(word))}
    is_plain = HERE in step.words and len(names) == 1
    if is_plain and len(step.words - LOAD_FLAGS) == 2 and file_name(meant[0]) not in names:
        return f"but the wheel has only {meant[0]}"
    known = _parts(step.words) | _parts({_folder(step.path)})
    if is_plain and not any(_parts({_folder(path)}) <= known for path in meant):
        return f"by a path that is not seen to lead to {meant[0]}"
    return None


def _in_folders(step: Step, paths: Sequence[str]) -> list[str]:
    """In the folders that its words name. With no name, in or above the Python file's own."""
    if names := _folder_names(step.words):
        return [path for path in paths if file_name(_folder(path)) in names]
    home = f"{_folder(step.path)}/"
    return [
        p for p in paths if HERE in step.words and home.startswith(f"{_folder(p)}/".lstrip("/"))
    ]


def _folder(path: str) -> str:
    return posixpath.dirname(installed_path(path))


def _parts(words: Set[str]) -> set[str]:
    return {part for word in words for part in re.split(r"[/\\]", word)} - {"", ".", ".."}


def _folder_names(words: Set[str]) -> set[str]:
    parts = _parts(words) - {HERE, ON_PATH, *LOAD_FLAGS}
    return {part for part in parts if "*" not in part and not LIBRARY_ENDING.search(part)}


def named_by(words: Set[str], paths: Sequence[str]) -> list[str]:
    """The files that these pieces of a path spell most exactly."""
    names = {_spelled(file_name(word)) for word in words if word != ANYTHING}
    modules = {word for word in words if "." in word}
    if exact := [p for p in paths if _spelled(file_name(p)) in names or module_name(p) in modules]:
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


def _is_plain_choice(words: Set[str], paths: Sequence[str]) -> bool:
    """Whether the words leave no doubt that this one file is meant."""
    names = set(map(file_name, words))
    is_other_named = any(".so" in name.removeprefix(".so") for name in names - {"*.so"})
    return len(paths) == 1 and (file_name(paths[0]) in names or not is_other_named)


def file_name(path: str) -> str:
    return path.rpartition("/")[2]
