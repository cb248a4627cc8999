"""Every load that a wheel can make, in order, and how surely importing it makes each."""

from collections.abc import Iterator
from functools import cache, cached_property

from wheelmill._loader.entries import Entry, Reach, entries_of, reach_by_mentions
from wheelmill._loader.search import Load, Miss, Places, load_of
from wheelmill._loader.unresolved import Unresolved, unresolved_in
from wheelmill._wheel.facts import Facts


class Walk:
    def __init__(self, facts: Facts) -> None:
        self.places = Places(facts)
        self.loads: list[Load] = []
        self.unresolved: dict[Entry, list[Unresolved]] = {}
        self._entries_for: dict[str, list[Entry]] = {path: [] for path in self.places.own}
        # It reads all the Python, so only a file with a fault is asked about.
        self.reach_of_entry = cache(self._reach_of_entry)
        in_process: dict[str, Load] = {}
        for entry in entries_of(facts):
            others = entry.earlier.paths - {entry.path}
            before = [load for path, load in in_process.items() if path in others]
            self.loads.append(load := load_of(entry, before, self.places))
            self.unresolved[entry] = list(unresolved_in(load, self.places))
            for path in self._paths_in(load):
                self._entries_for[path].append(entry)
            faults: list[Miss | Unresolved] = [*load.misses, *self.unresolved[entry]]
            fails = any(each.is_sure for each in faults)
            # A load that fails leaves nothing. If that ends the import, one report is enough.
            if not fails or entry.reach != Reach.OPTIONAL:
                in_process.setdefault(entry.path, load)

    def reach_of(self, path: str) -> Reach | None:
        """None for a file that is no library, program or placeholder of the wheel."""
        if (entries := self._entries_for.get(path)) is None:
            return None
        if any(entry.reach == Reach.CERTAIN for entry in entries):
            return Reach.CERTAIN
        return max(map(self.reach_of_entry, entries), default=Reach.NEVER)

    @cached_property
    def plugins(self) -> frozenset[str]:
        """The libraries and programs that no Python code loads or names."""
        unseen = (p for p, es in self._entries_for.items() if not any(e.reach for e in es))
        return frozenset(path for path in unseen if self.reach_of(path) == Reach.NEVER)

    def _reach_of_entry(self, entry: Entry) -> Reach:
        reach = reach_by_mentions(entry, self.places.facts)
        has_other = any(load.entry.reach == Reach.CERTAIN for load in self.loads)
        return Reach.LIKELY if reach == Reach.UNKNOWN and not has_other else reach

    def _paths_in(self, load: Load) -> Iterator[str]:
        misses = (miss for miss in load.misses if miss.by == "link")
        unfound = (self.places.anywhere(miss.name, miss.needer) for miss in misses)
        files = (*load.files, *filter(None, unfound))
        return (file.path for file in files if file.path in self.places.own)
