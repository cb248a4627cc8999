"""What the front page keeps for a rebuild, since no file and no other page shows it."""

from typing import Self

from pydantic import AwareDatetime, BaseModel

from wheelmill._index.catalog import Catalog, Shape, SiteAddress
from wheelmill._index.entry import Entry, VersionText
from wheelmill._index.old_pages import Decision, SitePath

MEMO_TAG = '<script type="application/json" id="memo">'


class Places(BaseModel, frozen=True):
    indexes: tuple[str, ...] = ()
    pages: tuple[str, ...] = ()
    nightly: str | None = None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(indexes=entry.indexes, pages=entry.pages, nightly=entry.nightly)


class Memo(BaseModel, frozen=True):
    url: SiteAddress | None = None
    yank_decided: dict[str, AwareDatetime] = {}  # by file
    shape: Shape = Shape()
    places: dict[str, Places] = {}  # of each file that is not just in its label's folder
    homes: tuple[SitePath, ...] = ()  # the folders of those
    expired: dict[str, VersionText] = {}
    old_pages: tuple[SitePath, ...] = ()
    old_sources: tuple[str, ...] = ()
    old_decisions: dict[str, Decision] = {}

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        moved = [entry for entry in catalog.files if Places.of(entry) != Places()]
        return cls(
            url=catalog.url,
            yank_decided={e.file: e.yank_decided for e in catalog.files if e.yank_decided},
            shape=catalog.shape,
            places={entry.file: Places.of(entry) for entry in moved},
            homes=tuple(sorted({entry.folder for entry in moved})),
            expired=catalog.expired,
            old_pages=tuple(catalog.old.pages),
            old_sources=catalog.old.sources,
            old_decisions=catalog.old.decisions,
        )
