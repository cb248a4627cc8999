"""Releases for the tests of the index `auto`, and ways to read what it offers."""

import json

from packaging.version import Version

from helpers.wheelcraft import LIBRARY, LINUX, make_wheel
from wheelmill._index.catalog import read_catalog
from wheelmill._targets.label import torch_label

GROUPS = {"sm80": "8.0;8.6", "sm90": "9.0", "sm120": "12.0"}
EVERY_GPU = "7.5;8.0;8.6;9.0;12.0+PTX"
ARM = "py3-none-manylinux_2_28_aarch64"


def grouped_release(wheels, folder, version="1.0", cuda="cu128", **fields):
    """No group has 7.5, so only the all-GPU wheel serves that."""
    for group, gpus in GROUPS.items():
        wheels.make(folder, f"{version}+{cuda}.{group}", gpus, **fields)
    wheels.make(folder, f"{version}+{cuda}", EVERY_GPU, **fields)
    return folder


def torch_wheel(compiler, folder, label, gpus, torch, python="cp312-cp312", name="demo"):
    """On torch's unstable ABI, and so for one release of torch. CUDA's runtime is linked in."""
    code = "namespace c10 { void warn(); } void host() { c10::warn(); }"
    library = compiler.library(compiler.cuda("scale", gpus), code=code)
    return make_wheel(
        folder,
        {LIBRARY: library},
        name=name,
        version=f"1.0+{label}.{torch_label(Version(torch))}",
        tag=f"{python}-manylinux_2_28_x86_64",
        requires=[f"torch=={torch}"],
    )


def copy_name(label=None, version="1.0+auto", tag=LINUX):
    return "-".join(filter(None, ("demo", version, tag, label))) + ".whl"


def offers(site, version="1.0+auto"):
    """By each label in the index's table, its GPUs and its oldest CUDA."""
    table = json.loads((site / f"auto/demo/demo-{version}-variants.json").read_text())
    rows = {label: row["nvidia"] for label, row in table["variants"].items()}
    return {
        label: (" ".join(row["sm_arch"]), row["cuda_version_lower_bound"][0])
        for label, row in rows.items()
    }


def sources(site):
    """By each copy's name, the version of the wheel that it is made from."""
    return {copy.file: copy.source.split("-")[1] for copy in read_catalog(site).auto}
