"""The matrix that `wheelmill build SOURCE` stands for."""

import argparse
import sys
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.files import sha256_file
from wheelmill._build.archives import unpack_sdist
from wheelmill._cli.progress import TerminalReporter
from wheelmill._cli.project import Project
from wheelmill._init.first_matrix import DEFAULT_TORCH
from wheelmill._project.document import Document
from wheelmill._project.matrix import parse_matrix
from wheelmill._project.package import load_package
from wheelmill._project.schema import PackageEntry
from wheelmill._targets.platform import host_platform
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.workshop import Workshop


def open_source(args: argparse.Namespace) -> Project:
    for flag in ("matrix", "variant", "package", "pypi", "all"):
        if getattr(args, flag):
            raise InputError(
                f"--{flag} chooses from a matrix, and SOURCE builds without one. Drop either."
            )
    if not args.cuda or not args.gpus:
        raise InputError("Without a matrix, say what to build for, like `--cuda 12.8 --gpus 9.0`.")
    workshop = Workshop(load_settings(Path.cwd()), None, TerminalReporter())
    folder = _project_folder(args.source, workshop)
    package = load_package(folder, PackageEntry(path=str(folder)))
    if package.torch_abi != "none" and not args.torch:
        if not package.torch_headers_only:
            raise InputError(
                f"{args.source} builds against torch. Say which, like `--torch 2.10.0`."
            )
        args.torch = [DEFAULT_TORCH]
    entry = {"path": str(folder), "torch": args.torch or []}
    if args.python or package.python_tag != "py3-none":
        entry["python"] = args.python or [f"{sys.version_info.major}.{sys.version_info.minor}"]
    host = host_platform()
    data = {
        "packages": [entry],
        "cuda": args.cuda,
        "gpus": args.gpus,
        "platforms": args.platform or [host.name if host else "linux-x86_64"],
    }
    return Project(parse_matrix(Document(Path("command line"), data, {})), workshop)


def _project_folder(source: Path, workshop: Workshop) -> Path:
    if source.is_dir():
        return source.resolve()
    if not source.is_file():
        raise InputError(f"{source} does not exist. Name a project's folder or its sdist.")
    name = f"given-{sha256_file(source)[:16]}"
    return workshop.cache.entry("sdists", name, lambda f: unpack_sdist(source, f / "src")) / "src"
