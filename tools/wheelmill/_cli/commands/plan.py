"""wheelmill plan"""

import argparse
from dataclasses import asdict

from wheelmill._cli.flags import add_matrix_flag, add_nightly_flag, open_matrix
from wheelmill._cli.output import print_json, print_table
from wheelmill._plan.ci_jobs import plan_ci_jobs, session_of
from wheelmill._plan.variant import Variant
from wheelmill._targets.spelling import for_cmake, for_nvcc, for_torch, format_targets


def configure(parser: argparse.ArgumentParser) -> None:
    add_matrix_flag(parser)
    add_nightly_flag(parser)


def run(args: argparse.Namespace) -> bool:
    project = open_matrix(args.matrix)
    targets = project.toolbox.settings.targets
    plan = project.plan(nightly=args.nightly, targets=targets)
    if targets:
        project.toolbox.reporter.note("WHEELMILL_GPUS replaces the matrix's GPU groups.")
    if args.json:
        variants = [_describe(variant) for variant in plan.variants]
        print_json({"variants": variants, "sdists": plan.sdists, **asdict(plan_ci_jobs(plan))})
    else:
        rows = [
            (v.wheel, format_targets(v.targets) or "none", session_of(v)) for v in plan.variants
        ]
        rows += [(sdist, "none", "build-pypi") for sdist in plan.sdists]
        print_table(("File", "GPUs", "Session"), rows)
    return True


def _describe(variant: Variant) -> dict[str, object]:
    label = variant.label
    return {
        "wheel": variant.wheel,
        "package": variant.name,
        "version": variant.full_version,
        "kind": variant.kind,
        "label": label,
        "group": label.group,
        "cuda": label.cuda,
        "platform": variant.platform if label.cuda else None,
        "python": variant.own_python,
        "torch": variant.pinned_torch,
        "gpus": format_targets(variant.targets),
        "nvcc_flags": for_nvcc(variant.targets),
        "cmake_architectures": for_cmake(variant.targets),
        "torch_cuda_arch_list": for_torch(variant.targets),
        "size_budget": variant.size_budget,
        "publishable": label.is_publishable,
        "session": session_of(variant),
    }
