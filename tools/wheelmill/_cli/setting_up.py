"""init, schema, triton and cache."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import wheelmill
from wheelmill import format_size
from wheelmill._cli.flags import given
from wheelmill._cli.output import TerminalReporter, print_table


def init(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", metavar="FOLDER", help="the project's folder (default: this one)")
    about = "the CUDA version (default: the project's own, or else torch's, or else 12.8)"
    add("--cuda", metavar="VERSION", help=about)
    about = """one list of GPUs, like "8.0;9.0" (default: the project's own, or else four groups)"""
    add("--gpus", metavar="LIST", help=about)
    about = "the torch to build with (default: the project's own, 2.10.0, or the newest allowed)"
    add("--torch", metavar="VERSION", help=about)
    about = "where nox gets wheelmill (default: where this one came from)"
    add("--wheelmill", metavar="URL", help=about)
    parser.set_defaults(run=_init)


def _init(args: argparse.Namespace) -> wheelmill.Result:
    options = given(args, "folder cuda gpus torch wheelmill")
    done = wheelmill.init(**options, reporter=TerminalReporter())
    results = dict.fromkeys(done.written, "written") | dict.fromkeys(done.kept, "kept as it was")
    rows = sorted((_from_here(done.root / name), result) for name, result in results.items())
    print_table(("File", "Result"), rows)
    print(f"\nNext, in {done.root}: nox -s {done.session} test-wheels")
    print(f"To release, commit these files, and push the tag {done.tag}.")
    if done.setup:
        print("\nBefore the first release:", *(f"  - {step}" for step in done.setup), sep="\n")
    return done


def _from_here(path: Path) -> str:
    """On Windows, no relative path leads to another drive."""
    return (
        os.path.relpath(path)
        if path.absolute().drive.lower() == Path.cwd().drive.lower()
        else str(path)
    )


def schema(parser: argparse.ArgumentParser) -> None:
    where = "where to write it, in place of an earlier one (default: matrix.schema.json)"
    parser.add_argument("file", nargs="?", metavar="FILE", help=where)
    parser.set_defaults(run=lambda args: _print_written(wheelmill.schema(**given(args, "file"))))


def triton(parser: argparse.ArgumentParser) -> None:
    where = "the package's folder, such as src/my_package"
    parser.add_argument("folder", metavar="FOLDER", help=where)
    parser.set_defaults(run=lambda args: _print_written(wheelmill.triton(args.folder)))


def _print_written(result: wheelmill.Written) -> wheelmill.Result:
    print(f"Wrote {result.written}. {result.next_step}")
    return result


def cache(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "what to do (default: show)"
    add("action", nargs="?", choices=("show", "prune"), default="show", help=about)
    add("areas", nargs="*", metavar="AREA", help="only these of the areas that `show` lists")
    about = "prune only what has not been used for so long"
    add("--older-than", type=float, metavar="DAYS", help=about)
    parser.set_defaults(run=_cache)


def _cache(args: argparse.Namespace) -> wheelmill.Result:
    use = wheelmill.cache(**given(args, "areas older_than"), prune=args.action == "prune")
    rows = [(area, format_size(size), use.holds[area]) for area, size in use.areas.items()]
    print_table(("Area", "Size", "Holds"), rows)
    print(f"\n{format_size(use.total)} in {use.path}")
    if args.action == "prune":
        print(f"Freed {format_size(use.freed)}. uv keeps its own downloads: see `uv cache clean`.")
    return use
