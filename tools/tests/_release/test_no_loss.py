"""Releases, additions, extra wheels, nightlies, yanks and cut runs, in a seeded order.

Each goes through the real `publish`, from a runner that keeps nothing. A rebuilt wheel never has
the bytes of the last build, so any published name that was rebuilt would show.
"""

import hashlib
import itertools
import random
import shutil

import pytest

from helpers.projects import git
from wheelmill._base import http
from wheelmill._index.catalog import read_catalog
from wheelmill._release.model import release_of
from wheelmill._targets.label import is_nightly

SEED, KEEP = 1, 1
# Each with where its run is cut.
STEPS = [
    *(("release", "repository"), ("release", "deployment"), ("addition", "github")),
    *(("nightly", "github"), ("nightly", None), ("nightly", None), ("yank", None)),
]


class History:
    def __init__(self, seed, project, cli, served, url, github, pypi):
        self.random, self.project, self.cli = random.Random(seed), project, cli
        self.served, self.url, self.github, self.pypi = served, url, github, pypi
        self.site = project.folder / "site"
        self.tags, self.cudas, self.builds = [], ["12.8"], 0
        self.cut = None  # the tag whose upload stopped halfway
        self.due = set()  # the wheels of each run that finished, even if its site was not deployed
        self.yanked, self.hashes, self.nightlies = set(), {}, []

    def commit(self, has_extra=False):
        keys = [f"nightly: {{keep: {KEEP}}}", "accept-loss: macos-arm64"]
        keys += ["extra-wheels: wheelhouse/*.whl"] * has_extra
        index = f"url: '{self.url}', first: 1.0"
        if self.github:
            keys += [f"repository: '{self.pypi.url}'", "github: public"]
            index += ", files: github"
        release = f"{{{', '.join(keys)}, index: {{{index}}}}}"
        cudas = f"[{', '.join(self.cudas)}]"
        self.project.commit_version(release, f"1.{len(self.tags)}", "{sm90: 9.0}", cudas)

    def release(self, accident):
        self.finish()
        self.commit(has_extra := self.random.random() < 0.5)
        self.tags.append(tag := f"v1.{len(self.tags)}")
        git(self.project.folder, "tag", tag)
        if self.github:
            self.github.refs[f"tags/{tag}"] = self.project.commit
        if has_extra:
            self.project.add_extra(tag[1:])
        self.run(tag, accident)

    def addition(self, accident):
        self.finish()
        self.cudas += [cuda for cuda in ("12.6", "12.9") if cuda not in self.cudas][:1]
        self.commit(has_extra=True)
        tag = self.random.choice(self.tags)
        self.project.add_extra(f"{tag[1:]}+rocm{self.builds}")
        self.run(tag, accident, "--ref", tag)

    def nightly(self, accident):
        self.commit()
        if self.github:
            self.github.refs[self.project.commit] = self.project.commit
        self.run(None, accident, "--nightly")

    def yank(self, accident):
        file = self.random.choice(sorted(e.file for e in self.listed() if self.is_lasting(e.file)))
        words = ("--output", self.site, "--previous", self.url, "--yank", file)
        assert self.cli("index", *words)[0] == 0
        self.yanked.add(file)
        self.deploy()

    def finish(self):
        if self.cut:
            self.commit()
            self.run(self.cut, None, "--ref", self.cut)

    def run(self, tag, accident, *flags):
        project, github, self.builds = self.project, self.github, self.builds + 1
        for name in project.build_missing(tag, nightly=not tag):
            if name.endswith(".whl"):
                project.rebuild(name, summary=f"Build {self.builds}")
        if github:
            left = itertools.count(self.random.randint(1, 2), -1)  # wheels that still arrive
            is_cut = accident == "github"
            github.cut_upload = lambda name: is_cut and name.endswith(".whl") and next(left) <= 0
            self.pypi.refused = lambda name: accident == "repository" and "any" in name
        words = ("publish", "--upload", "--json", "--matrix", project.matrix, *flags)
        code, report = self.cli(*words)
        shutil.rmtree(project.folder / "wheelhouse", ignore_errors=True)
        assert bool(code) == bool(github and accident in ("github", "repository")), str(report)
        if code:
            assert "checks" not in report, report
            self.cut = tag or self.cut
            return
        if tag:
            self.cut = None
            self.due |= {name for name in report["files"] if name.endswith(".whl")}
        if accident == "deployment" and github:
            shutil.rmtree(self.site)
            return
        self.deploy()
        listed = {entry.file for entry in self.listed()}
        if tag:
            assert self.due <= listed
        else:
            assert {variant.wheel for variant in project.plan.variants} <= listed
            nightlies = {release_of(name) for name in listed if not self.is_lasting(name)}
            assert len(nightlies) == KEEP

    def deploy(self):
        before = {entry.file for entry in self.listed() if self.is_lasting(entry.file)}
        shutil.rmtree(self.served, ignore_errors=True)
        self.site.rename(self.served)
        assert before <= {entry.file for entry in self.listed()}

    def listed(self):
        catalog = read_catalog(self.served)
        return catalog.wheels if catalog else ()

    @staticmethod
    def is_lasting(file):
        return not is_nightly(release_of(file)[1])

    def check(self):
        """No name has changed its bytes, each link leads to its file, and each yank stands."""
        files = {path.name: path.read_bytes() for path in self.served.rglob("*.whl")}
        if self.github:
            files |= {a["name"]: a["data"] for a in self.github.assets if a["state"] == "uploaded"}
            assert all(files[name] == file["data"] for name, file in self.pypi.files.items())
        # A metadata file counts as published once its wheel is.
        for name in (name for name in files if name.removesuffix(".metadata") in files):
            sha256 = hashlib.sha256(files[name]).hexdigest()
            assert self.hashes.setdefault(name, sha256) == sha256, name
        for entry in read_catalog(self.served).files:
            assert (entry.file in files, self.hashes[entry.file]) == (True, entry.sha256)
            assert not entry.url or http.hash_of(entry.url) == entry.sha256
        assert {entry.file for entry in self.listed() if entry.yanked is not None} == self.yanked

    def play(self):
        self.release(None)
        for step, accident in self.random.sample(STEPS, len(STEPS)):
            getattr(self, step)(accident)
            self.check()
        self.finish()
        self.release(None)
        self.check()


@pytest.mark.integration
@pytest.mark.parametrize("is_everywhere", [False, True])
def test_nothing_is_lost(project, cli, serve, tmp_path, request, is_everywhere):
    names = ("github", "pypi", "login")
    github, pypi, _ = map(request.getfixturevalue, names) if is_everywhere else [None] * 3
    served = tmp_path / "served"
    History(SEED, project, cli, served, serve(served), github, pypi).play()
