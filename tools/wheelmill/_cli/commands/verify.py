"""wheelmill verify"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from wheelmill._base.errors import InputError
from wheelmill._base.units import parse_size
from wheelmill._cli.flags import SUBJECT_HELP, add_config_flag, open_matrix, read_config
from wheelmill._cli.output import print_json
from wheelmill._cli.verdicts import print_verdict
from wheelmill._gate.judge import judge
from wheelmill._gate.promise import Promise
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.spelling import parse_targets
from wheelmill._wheel.read import read_subject, wheels_in


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("wheels", nargs="+", metavar="WHEEL", help=f"{SUBJECT_HELP}; or a folder of wheels")
    add("--gpus", metavar="LIST", help='the promised GPUs, such as "8.0;9.0;12.0+PTX"')
    add("--cuda", metavar="X.Y", help="the promised CUDA version")
    add("--driver", metavar="BRANCH", help="the oldest driver that must work, such as 535")
    add("--max-size", metavar="SIZE", help='the size budget, such as "25 MB"')
    add("--matrix", type=Path, metavar="FILE", help="take each wheel's promise from this matrix")
    add("--source", type=Path, metavar="DIR", help="scan this project, and read its pyproject.toml")
    add_config_flag(parser)
    add(
        "--github",
        action="store_true",
        help="also write annotations and a job summary for GitHub Actions",
    )


def run(args: argparse.Namespace) -> bool:
    if args.json and args.github:
        raise InputError("--json and --github both write to standard output. Choose one.")
    asked = _promise_from_flags(args)
    plan = open_matrix(args.matrix).plan() if args.matrix else None
    verdicts = []
    for subject in (each for text in args.wheels for each in wheels_in(text) or [text]):
        facts = read_subject(subject)
        promise = asked.filled_from(Promise.of(plan.variant_like(facts))) if plan else asked
        verdict = judge(facts, promise)
        verdicts.append((facts.name, verdict))
        if not args.json:
            print_verdict(facts.name, verdict)
        if args.github:
            from wheelmill._cli.annotations import report_verdict

            report_verdict(facts.name, verdict, promise.source)
    is_ok = all(verdict.ok for _, verdict in verdicts)
    if args.json:
        findings = [{**f.to_json(), "wheel": name} for name, v in verdicts for f in v.findings]
        skipped = [{**vars(skip), "wheel": name} for name, v in verdicts for skip in v.skipped]
        waived = [{**row.to_json(), "wheel": name} for name, v in verdicts for row in v.waived]
        print_json({"ok": is_ok, "findings": findings, "skipped": skipped, "waived": waived})
    return is_ok


def _promise_from_flags(args: argparse.Namespace) -> Promise:
    if args.driver is not None and not re.fullmatch(r"[0-9]{3}(\.[0-9]+)*", args.driver):
        raise InputError(f"'{args.driver}' is not a driver version. Write one like 535.")
    config = args.config
    if args.source:
        if not args.source.is_dir():
            raise InputError(f"--source {args.source} is not a folder. Name the project's folder.")
        if not config and (args.source / "pyproject.toml").is_file():
            config = args.source / "pyproject.toml"
    return replace(
        read_config(config),
        targets=None if args.gpus is None else parse_targets(args.gpus),
        cuda=None if args.cuda is None else Cuda.parse(args.cuda),
        size_budget=None if args.max_size is None else parse_size(args.max_size),
        source=args.source,
        driver=None if args.driver is None else int(args.driver[:3]),
    )
