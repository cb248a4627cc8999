"""wheelmill init"""

import argparse
import os
from pathlib import Path

from wheelmill._base.errors import EXIT_OK, InputError
from wheelmill._cli.output import add_json_flag, print_json, print_table
from wheelmill._cli.progress import TerminalReporter
from wheelmill._cli.project import MATRIX_FILE, Project
from wheelmill._init import automation, origin
from wheelmill._init.first_files import find_root, parse_unwritten, render_lock, write_new
from wheelmill._init.first_matrix import DEFAULT_TORCH, Wishes, render_matrix
from wheelmill._plan.variant import cuda_label
from wheelmill._project.fields import parse_cuda, parse_torch
from wheelmill._project.matrix import Matrix, load_matrix
from wheelmill._project.package import load_package
from wheelmill._project.schema import PackageEntry
from wheelmill._targets.gpus import parse_targets
from wheelmill._toolchain.lockfile import LOCK_FILE
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.workshop import Workshop


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), metavar="FOLDER", help="default: this one"
    )
    parser.add_argument("--cuda", metavar="VERSION", help="default: torch's own, or else 12.8")
    parser.add_argument("--gpus", metavar="LIST", help='like "8.0;9.0"; default: four groups')
    parser.add_argument("--torch", metavar="VERSION", help=f"default: {DEFAULT_TORCH}, if allowed")
    parser.add_argument(
        "--wheelmill", metavar="URL", help="where nox gets wheelmill; default: as this one was got"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if not args.folder.is_dir():
        raise InputError(f"{args.folder} is not a folder. Name the project's folder.")
    folder = args.folder.resolve()
    root, reporter = find_root(folder), TerminalReporter()
    workshop = Workshop(load_settings(root), None, reporter)
    files, notes = automation.render_repository_files(root), []
    if _is_missing(root / automation.NOXFILE, args, "wheelmill"):
        source = (
            origin.given_origin(args.wheelmill) if args.wheelmill else origin.installed_origin()
        )
        files[automation.NOXFILE] = automation.render_noxfile(source)
        if origin.is_local(source):
            notes.append(
                f"{automation.NOXFILE} installs wheelmill from {source}, which only this machine "
                "has. Before you push, put a git+https:// address of wheelmill in its header."
            )
    matrix = _matrix(args, folder, root, files)
    if _is_missing(root / LOCK_FILE, args):
        with workshop.cache.in_use():
            files[LOCK_FILE] = render_lock(Project(matrix, workshop).plan(), workshop)
    elif MATRIX_FILE.name in files:
        notes.append(f"{LOCK_FILE} is older than the new matrix. Run `wheelmill lock`.")
    written = write_new(root, files)
    for note in (*notes, *automation.advise(root)):
        reporter.note(note)
    kept = sorted({*files, MATRIX_FILE.name, LOCK_FILE, automation.NOXFILE} - set(written))
    if args.json:
        print_json({"root": str(root), "written": sorted(written), "kept": kept})
        return EXIT_OK
    results = dict.fromkeys(written, "written") | dict.fromkeys(kept, "kept as it was")
    print_table(
        ("File", "Result"), sorted((os.path.relpath(root / n), results[n]) for n in results)
    )
    print(f"\nNext, in {root}: nox -s build-{cuda_label(matrix.spec.cuda[0])} test-wheels")
    return EXIT_OK


def _matrix(args: argparse.Namespace, folder: Path, root: Path, files: dict[str, str]) -> Matrix:
    """The one that exists, or else a new one, whose text is added to `files`."""
    path = root / MATRIX_FILE
    if not _is_missing(path, args, "cuda", "gpus", "torch"):
        return load_matrix(path)
    wishes = Wishes(
        None if args.cuda is None else parse_cuda(args.cuda),
        None if args.gpus is None else parse_targets(args.gpus),
        None if args.torch is None else parse_torch(args.torch),
    )
    relative = folder.relative_to(root).as_posix()
    package = load_package(folder, PackageEntry(path=relative))
    files[MATRIX_FILE.name] = render_matrix(package, relative, wishes)
    return parse_unwritten(files[MATRIX_FILE.name], path)


def _is_missing(path: Path, args: argparse.Namespace, *flags: str) -> bool:
    """`flags` shape that file, so they are refused if it is to be kept."""
    if not os.path.lexists(path):
        return True
    if flag := next((flag for flag in flags if getattr(args, flag) is not None), None):
        raise InputError(f"{path} exists, and init replaces nothing. Edit it, and drop --{flag}.")
    return False
