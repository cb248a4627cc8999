"""What the import probe is asked to import and to open, in one wheel."""

from collections.abc import Sequence
from dataclasses import dataclass

from wheelmill._gate.checks.python import absent_modules
from wheelmill._loader.entries import Reach, file_name
from wheelmill._loader.walk import Walk
from wheelmill._targets.platform import Platform
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.facts import Certainty, Facts, installed_path, is_for_import
from wheelmill._wheel.readers.content import MACOS_LIBRARY


@dataclass(frozen=True)
class Question:
    """The probe goes through these in order. It tries optional and later ones in children."""

    first: Sequence[str] = ()  # imported as a user would, before even torch
    libraries: Sequence[str] = ()  # each must load by itself
    modules: Sequence[str] = ()
    optional: Sequence[str] = ()  # they may need what is not here
    later: Sequence[str] = ()  # libraries that the import leaves for later
    helpers: Sequence[str] = ()  # modules that may load what one of those needs first
    preloads: Sequence[str] = ()  # libraries that it may need first

    @property
    def module_count(self) -> int:
        return len(self.first) + len(self.modules) + len(self.optional)


def question_for(wheel: DistFile, modules: Sequence[str], has_smoke: bool) -> Question:
    facts = wheel.facts
    # A smoke script loads libraries the package's own way. Without one, each is opened here.
    libraries = [] if has_smoke else _loadable_libraries(wheel)
    if not facts.record:
        return _of_stranger(facts, modules, libraries)
    plain = [name for name in modules if "." in name and facts.modules[name].endswith(".py")]
    optional = plain if facts.record.upstream else []
    required = [name for name in modules if name not in optional]
    return Question((), list(map(installed_path, libraries)), required, optional)


def _of_stranger(facts: Facts, modules: Sequence[str], libraries: Sequence[str]) -> Question:
    """Of a wheel that we did not build, only what the gate cannot settle is asked."""
    steps = [step for steps in facts.main_traces for step in steps if step.kind == "import"]
    main = [name for name in facts.main_modules if name in modules]
    first = [name for name in main if facts.modules[name].endswith(".py")]
    # The real import has decided on what it came to.
    tried = {name for step in steps if step.certainty != Certainty.MAYBE for name in step.words}
    walked = Walk(facts)
    reaches = {load.entry: walked.reach_of_entry(load.entry) for load in walked.loads}
    decided = {e.path for e in reaches if e.step and e.reach > Reach.ON_REQUEST}
    wanted = {e.path for e, reach in reaches.items() if reach not in (Reach.NEVER, Reach.OPTIONAL)}
    wanted -= decided
    names = {file_name(path).partition(".")[0] for path in wanted}
    loading = {mention.path for name in names for mention in facts.mentions(name)}
    loading |= {file.path for file in facts.python_files if file.load_words}
    loading |= {finding.path for finding in absent_modules(facts)}
    optional = [
        name
        for name in modules
        if name not in tried and is_for_import(path := facts.modules[name])
        if path in wanted or path in loading or name in facts.traces
    ]
    later = [path for path in libraries if path in wanted - set(facts.modules.values())]
    bare = [name for name in main if name not in first]
    helpers = [name for name in optional if facts.modules[name].endswith(".py")]
    preloads = [path for path in libraries if path not in facts.modules.values()]
    later, preloads = (list(map(installed_path, paths)) for paths in (later, preloads))
    return Question(first, (), bare, optional, later, helpers, preloads)


def _loadable_libraries(wheel: DistFile) -> list[str]:
    """A program, a file for another machine, or one outside site-packages cannot be loaded."""
    facts = wheel.facts
    if Platform.host().is_windows:  # only the package's own code knows where their DLLs lie
        return []
    paths = [
        library.path
        for library in facts.libraries
        if library.role == "shared" and library.suits(wheel.platform)
    ]
    if wheel.platform.is_macos:  # the gate has read none of them
        paths += (file.path for file in facts.unread if file.reason == MACOS_LIBRARY)
    return [path for path in paths if not installed_path(path).partition("/")[0].endswith(".data")]
