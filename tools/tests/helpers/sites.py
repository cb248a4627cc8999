"""Wheels with a project's own labels, other tools' indexes, and ways to read a site."""

import hashlib
from dataclasses import replace
from functools import cache
from urllib.parse import quote

from helpers.wheelcraft import make_wheel
from wheelmill._index.catalog import Catalog, Shape
from wheelmill._index.entry import Entry
from wheelmill._index.layout import placed
from wheelmill._index.old_pages import links_in
from wheelmill._index.site import Supply, write_site
from wheelmill._profile.coverage import GpuSupport
from wheelmill._targets.cuda import parse_cuda_or_cpu
from wheelmill._targets.gpus import FUTURE_GPU, best_code, parse_targets
from wheelmill._targets.label import Label
from wheelmill._targets.toolkits import (
    KNOWN_GPUS,
    driver_for_cubins,
    driver_for_gpu,
    driver_for_ptx,
)
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.record import BuildRecord

MAC = "py3-none-macosx_11_0_arm64"


def spelled(folder, version, cuda, torches=(), group="all", files=None, **options):
    """A wheel whose record says what its label means. `torches` are patch releases."""
    cuda, targets = parse_cuda_or_cpu(cuda), parse_targets("9.0") if cuda != "cpu" else ()
    record = BuildRecord(
        Label.of(cuda, group, targets, torches[0] if torches else None),
        cuda,
        targets,
        toolchain={"torch": torches[0]} if torches else {},
        spelled_label=Label(version.partition("+")[2].partition(".g")[0]),
        later_torches=tuple(torches[1:]),
    )
    if torches:
        options.setdefault("requires", [f"torch>={torches[0]},<={torches[-1]}"])
    return make_wheel(folder, files or {}, version=version, record=record, **options)


class Farm:
    """Empty wheels that install, which the catalog lists as if they held GPU code."""

    def __init__(self, folder):
        self.dist, self.site = folder / "dist", folder / "site"
        self._files, self._entries = [], []

    def add(self, version, gpus=None, *, torch=None, needs=None, listing=None, **options):
        """`needs` replaces fields of its profile, and `listing` those of its entry."""
        requires = [] if torch is None else [f"torch{torch}"]
        path = make_wheel(self.dist, {}, version=version, requires=requires, **options)
        entry = Entry.of(file := DistFile.read(path))
        fields = {"size": 2_000_000 * len(parse_targets(gpus))} if gpus else {}
        profile = entry.profile
        if gpus:
            cuda = (needs or {}).get("cuda") or entry.label.cuda
            profile = replace(
                profile, code=parse_targets(gpus), gpus=_supports(gpus, cuda), cuda=cuda
            )
        if gpus and profile.needs_torch and profile.torch[0].is_one_series:
            profile = replace(profile, torch_abi="unstable")
        fields["profile"] = replace(profile, **needs or {})
        self._files.append(file)
        self._entries.append(entry.model_copy(update=fields | (listing or {})))
        return entry.file

    def write(self, url=None, **shape):
        catalog = placed(Catalog(url=url, wheels=(), shape=Shape(**shape)), self._entries)
        write_site(self.site, catalog, Supply(self._files))
        return self.site


@cache
def _supports(gpus, cuda):
    supports = {}
    for gpu in sorted({*KNOWN_GPUS, FUTURE_GPU}):
        supports[gpu] = GpuSupport("none")
        if code := best_code(parse_targets(gpus), gpu):
            is_native = code.kind == "cubin"
            driver = driver_for_cubins(cuda) if is_native else driver_for_ptx(cuda)
            level = "native" if is_native else "ptx"
            supports[gpu] = GpuSupport(level, max(driver, driver_for_gpu(gpu)))
    return supports


def link(href, wheel=None, attributes=""):
    fragment = f"#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}" if wheel else ""
    return f'<a href="{href}{fragment}"{attributes}>a file</a><br/>'


def write_page(path, *links):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["<html><body><h1>Déjà vu</h1>", *links, "</body></html>"]))


def old_wheel(folder, version, start="", **options):
    """Makes a wheel as another tool would, and returns a link to it."""
    return link(start + quote(make_wheel(folder, {}, version=version, **options).name))


def listed(page):
    """The version of each file on that page, with a star if it is yanked."""
    links = [each for each in links_in(page.read_text()) if each.file]
    versions = (each.file.removesuffix(".tar.gz").split("-")[1] for each in links)
    return sorted(text + "*" * each.is_yanked for text, each in zip(versions, links, strict=True))


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
