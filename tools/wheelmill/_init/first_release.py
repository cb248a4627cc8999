"""The `release` of a first matrix, which keeps the project's tags, schedule and destinations."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelmill._base.errors import listing
from wheelmill._base.git import git_output
from wheelmill._init.shell import Found
from wheelmill._init.workflows import ELSEWHERE, GITHUB, PAGES, PYPI, Workflow
from wheelmill._project.release_section import ReleaseSection

_PREFIX = r"((?:\w[\w.-]*?)??)"


class FirstRelease:
    """`building` are those of the workflows that build this package's wheels."""

    def __init__(
        self, root: Path, workflows: Sequence[Workflow], building: Sequence[Workflow]
    ) -> None:
        self._root, self._building = root, building
        self._places: dict[str, str] = {}
        for workflow in (*building, *workflows):
            self._places = dict(workflow.places) | self._places
        self._publishing = [each for each in workflows if each.places.keys() - {PAGES}]
        self.notes: list[str] = []

    @property
    def sends_wheels_to_pypi(self) -> bool:
        """If it sends only its sdist, a CUDA wheel there would change what every user gets."""
        return not self._publishing or any(PYPI in each.places for each in self._building)

    def lines(self, has_default: bool) -> Iterator[str]:
        places = self._places
        yield "# Where a version's tag sends the files. Delete each line that you do not want."
        yield "release:"
        if tag := self._tag():
            yield f"  tag: {json.dumps(tag.text)}  # from {tag.where}"
        if self._publishing and PYPI not in places:
            yield "  # repository: pypi  # none of your workflows publishes there"
        else:
            files = "the sdist and the default variant" if has_default else "the sdist"
            yield f"  repository: pypi  # {files}{self._like(PYPI)}"
        yield f"  github: public  # every file, on the release page{self._like(GITHUB)}"
        # A project's own site/ must be neither ignored nor written to.
        folder = ", folder: wheel-index" if git_output(self._root, "ls-files", "--", "site") else ""
        index = f"index: {{url: pages, files: github{folder}}}"
        if PAGES in places:
            yield f"  # {index}  # it would replace the site of {places[PAGES]}"
            self.notes.append(
                f"{places[PAGES]}: This deploys your GitHub Pages site, which an index there would "
                "replace, so the matrix has none yet. With `release.index.under`, an index shares "
                "the site, and `release.index.take-over` keeps the links of an earlier index."
            )
        else:
            yield f"  {index}  # on GitHub Pages, for pip and uv"
        if ELSEWHERE in places:
            self.notes.append(
                f"{places[ELSEWHERE]}: This publishes to a server that init does not know. Name it "
                "under `release.repository`, or copy the index's folder there."
            )
        yield from self._nightly()

    def _like(self, place: str) -> str:
        return f", as in {self._places[place]}" if place in self._places else ""

    def _tag(self) -> Found | None:
        """A workflow's pattern, if that shows how a tag starts. Otherwise, the latest tag does."""
        releasing = [each for each in self._building if each.places] or self._publishing
        for pattern in (pattern for workflow in releasing for pattern in workflow.tags):
            start = re.match(rf"{_PREFIX}(\*|\[0-9|\[1-9|\d)", pattern.text)
            if start and (start[1] or pattern.text.strip("*")):
                return Found(f"{start[1]}{{version}}", pattern.where)
        tags = (git_output(self._root, "tag", "--sort=-creatordate") or "").splitlines()
        for tag in tags:
            if start := re.fullmatch(rf"{_PREFIX}\d+(\.\d+)+((a|b|rc|\.post)\d+)?", tag, re.ASCII):
                return Found(f"{start[1]}{{version}}", f"your tag {tag}")
        return None

    def _nightly(self) -> Iterator[str]:
        for workflow in self._building:
            if schedule := workflow.schedule:
                line = f"nightly: {{schedule: {json.dumps(schedule.text)}}}"
                if workflow.publishes_on_schedule:
                    yield f"  {line}  # from {schedule.where}"
                    return
                self.notes.append(
                    f"{schedule.where}: This schedule builds wheels, and publishes none. To "
                    f"publish nightlies, add `{line}` under `release`."
                )


def rival_notes(workflows: Sequence[Workflow], release: ReleaseSection, ours: str) -> Iterator[str]:
    """On the project's own workflows that publish. `ours` is the path of wheelmill's."""
    tag = release.tag.format(version="1.0.0")
    for workflow in workflows:
        places = [place for place in workflow.places if place != PAGES]
        if places and workflow.starts_on(tag):
            yield (
                f"{workflow.path} publishes to {listing(places)} on a tag like {tag} or its "
                f"release, and so does {ours}. Before your next tag, delete it or take out that "
                "trigger, or the two will publish one version with different files."
            )
        elif PAGES in workflow.places and release.index and release.index.url == "pages":
            yield (
                f"{workflow.path} deploys GitHub Pages, and so does {ours}. "
                "Check that neither replaces the other's pages."
            )
