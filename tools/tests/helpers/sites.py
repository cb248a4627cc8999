"""Wheels with a project's own labels, other tools' indexes, and ways to read a site."""

import hashlib
from urllib.parse import quote

from helpers.wheelcraft import make_wheel
from wheelmill._index.old_pages import links_in
from wheelmill._targets.cuda import parse_cuda_or_cpu
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import Label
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
