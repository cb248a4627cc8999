"""The front page answers as `doctor --index` does, on sites of several shapes."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import product
from random import Random
from urllib.parse import urlencode

import pytest
from packaging.version import Version

from helpers.sites import MAC, Farm
from wheelmill._advice import diagnosis
from wheelmill._advice.machine import Machine, Torch
from wheelmill._doctor import choosing
from wheelmill._index.catalog import read_catalog
from wheelmill._profile.coverage import GpuSupport
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import Arch
from wheelmill._targets.platform import Platform

pytestmark = pytest.mark.integration
ARM, WINDOWS = "manylinux_2_28_aarch64", "win_amd64"
# What the page would draw for each choice. Drawing it takes too long for so many.
ANSWERS = """(choices) => JSON.stringify(JSON.parse(choices).map((choice) => {
  const { project, machine, open, problems } = understand(choice);
  if (open.length || problems.length) throw Error(JSON.stringify([choice, open, problems]));
  const advice = advise(project.releases.filter((release) => release.isOffered), machine);
  const { first, smaller, newest } = advice;
  return [advice.release.version, advice.ok, first?.wheel.file ?? null,
    (smaller ?? first)?.wheel.file ?? null,
    first ? Object.keys(TOOLS).map((tool) => commandOf(first, tool).join(" ")) : null,
    newest.release === advice.release ? [] : whyNot(newest.nearest, machine)];
}))"""
DRAWN = """(address) => {
  history.replaceState(null, "", `#${address}`);
  render();
  return [...document.querySelectorAll("#answer code, #verdict h2")].map((e) => e.textContent);
}"""


def groups(farm):
    """One package on the stable ABI, with GPU groups, two toolkits, a pure wheel and yanks."""
    farm.add("0.1", tag="py3-none-any")
    farm.add("1.0+cu126", "7.0;8.0;9.0+PTX", torch=">=2.9", python=">=3.9")
    for cuda, (group, gpus) in product(
        ("cu128", "cu130"), (("", "8.0;9.0a;12.0+PTX"), (".sm80", "8.0"), (".sm120", "12.0"))
    ):
        listing = {"yanked": "Wrong sums"} if cuda + group == "cu130.sm80" else {}
        farm.add(f"2.0+{cuda}{group}", gpus, torch=">=2.10", listing=listing)
    farm.add("2.0", "8.0;9.0a;12.0+PTX", torch=">=2.10", needs={"cuda": Cuda(12, 8)})
    farm.add("2.0+cu130", "9.0;11.0", torch=">=2.10", tag=f"py3-none-{ARM}")
    farm.add("2.0", torch=">=2.10", tag="py3-none-any")
    farm.add("2.1+cu128", "7.5", listing={"yanked": ""})
    farm.add("3.0rc1+cu128", "7.5")
    return {}


def pinned(farm):
    """A wheel for each torch and Python, on pages for --find-links."""
    for version, torch, cuda, python, system in (
        ("1.0", "==2.9.*", "cu118", "cp310-cp310", "manylinux_2_17_x86_64"),
        ("1.0", "==2.9.*", "cu126", "cp312-cp312", "manylinux_2_28_x86_64"),
        ("1.0", "==2.9.*", "cu126", "cp312-cp312", WINDOWS),
        ("1.1", "==2.11.0", "cu128", "cp312-abi3", "manylinux_2_34_x86_64"),
        ("1.1", "==2.11.0", "cu130", "cp312-cp312", "manylinux_2_28_x86_64"),
        ("1.1", "==2.11.0", "cu130", "cp314-cp314t", "manylinux_2_28_x86_64"),
        ("1.1", "==2.17.0.dev20261220", "cu130", "cp312-cp312", ARM),
    ):
        label = f"{cuda}.torch{'.'.join(torch[2:].split('.')[:2])}"
        farm.add(f"{version}+{label}", "7.5;8.6+PTX", torch=torch, tag=f"{python}-{system}")
    farm.add("1.1+cpu.torch2.11", torch="==2.11.0", tag="cp312-cp312-manylinux_2_28_x86_64")
    farm.add("1.0", torch="==2.9.*", tag=MAC, python=">=3.10.2,!=3.12.*")
    return {"find_links": ("torch-{torch}+{cuda.label}.html",)}


def mixed(farm):
    """Kernels that compile late or serve in part, other makers' GPUs, and an optional torch."""
    partial = {Arch(8, 0): GpuSupport("partly", 525), Arch(9, 0): GpuSupport("ptx", 575, 535)}
    farm.add("1.0+cu128", "7.5", needs={"falls_back_to_jit": True}, python="<3.13")
    farm.add("1.0", needs={"compiles_at_run_time": True}, tag="py3-none-any")
    farm.add("2.0+cu129", "8.0;9.0", needs={"gpus": partial, "linked_cuda": (12,)}, torch="<2.12")
    farm.add("2.0+cu124", "9.0", torch='>=2.10; extra == "torch"', tag=f"py3-none-{WINDOWS}")
    farm.add("2.0+rocm6.4")
    farm.add("2.0+cpu", tag="py3-none-macosx_11_0_universal2")
    return {"layout": "whl/{label}"}


def machine_of(choice):
    cuda = None if choice["cuda"] == "cpu" else Cuda.parse(choice["cuda"])
    gpus = [] if choice["gpu"] == "none" else choice["gpu"].split(",")
    machine = Machine(
        Platform(*choice["platform"].split("-")),
        tuple(Device("GPU", Arch(*map(int, gpu.split(".")))) for gpu in gpus),
        driver=Version(choice["driver"]) if gpus else None,
        glibc=Version(choice["glibc"]) if choice["glibc"] else None,
        python=Version(choice["python"].removesuffix("t")),
        is_free_threaded=choice["python"].endswith("t"),
    )
    if choice["torch"] == "none":
        return machine
    return replace(machine, torch=Torch(Version(choice["torch"]), cuda, lacks_cuda=not cuda))


def by_doctor(site, choice):
    (package,) = choosing.choose([], site, machine_of(choice))
    first, smallest = package.recommended, package.smallest
    return [
        package.version,
        bool(first and not package.remarks),
        first and first.wheel,
        smallest and smallest.wheel,
        first and [first.pip, first.uv, first.uv_add],
        list(next(iter(package.passed_over.values()), ())),
    ]


def options_of(page):
    def values(selector):
        found = page.eval_on_selector_all(f"{selector} option", "all => all.map(o => o.value)")
        return list(filter(None, found))

    gpus = page.evaluate("[...new Set(site.products.map(([, capability]) => capability))]")
    selects = {name: values(f"[name={name}]") for name in ("driver", "platform", "python", "cuda")}
    return {"gpu": ["none", *gpus], "torch": values("#torches"), "glibc": [""], **selects}


def choices_among(options):
    """Every combination within each set of questions that a rule joins, and a sample of the rest.

    The sample also has answers that can only be typed or pasted.
    """
    usual = {"gpu": "9.0", "driver": "580", "platform": "linux-x86_64", "python": "3.12"}
    usual |= {"torch": "2.11.0", "cuda": "12.8", "glibc": ""}
    for fixed, names in (
        ({}, ("gpu", "driver", "torch", "cuda")),
        ({"torch": "none"}, ("gpu", "driver", "platform")),
        ({}, ("torch", "cuda", "platform")),
        ({}, ("torch", "python", "platform")),
    ):
        for values in product(*(options[name] for name in names)):
            yield usual | fixed | dict(zip(names, values, strict=True))
    typed = {
        "gpu": ["3.7", "5.2", "9.1", "12.2", "13.0", "8.0,9.0", "7.0,8.6", "7.5,9.0,12.0"],
        "driver": [f"{int(driver) - 1}.99" for driver in options["driver"]] + ["700.1"],
        "platform": ["linux-x86_64"] * 10,
        "python": ["3.8.10", "3.10.1", "3.10.2", "3.12.7", "3.12.7", "3.16.0", "3.14.1t"],
        "torch": ["1.13.1", "2.9.7", "2.10.0a0", "2.11.0rc2", "2.11.0.post1", "2.17.0.dev20261221"],
        "cuda": ["10.2", "11.7", "12.7", "14.0"],
        "glibc": ["", "2.12", "2.17", "2.31", "2.34"],
    }
    random = Random(0)
    for _ in range(2000):
        yield {name: random.choice(options[name] + typed[name]) for name in options}


@pytest.mark.parametrize("shape", [groups, pinned, mixed])
def test_the_page_answers_as_doctor_does(visit, tmp_path, monkeypatch, shape):
    farm = Farm(tmp_path)
    page = visit(farm.write(**shape(farm)))
    choices = list(choices_among(options_of(page)))
    answers = json.loads(page.evaluate(ANSWERS, json.dumps(choices)))
    # These two only save time.
    catalog = read_catalog(farm.site)
    monkeypatch.setattr(choosing, "_part_at", lambda _: catalog)
    monkeypatch.setattr(diagnosis, "takes", cache(diagnosis.takes))
    for choice, (*answer, reasons) in zip(choices, answers, strict=True):
        *expected, why = by_doctor(page.site, choice)
        assert answer == expected, choice
        if "," not in choice["gpu"] and "No wheel with GPU code" not in "".join(why):
            assert plain(reasons) == plain(why), choice
    # Those were asked of the script. What it draws is the same.
    for choice, (_, is_ok, _, _, commands, _) in list(zip(choices, answers, strict=True))[::97]:
        drawn = page.evaluate(DRAWN, urlencode(choice))
        assert drawn == ([commands[0]] if is_ok else ["Nothing fits"]), choice
    assert {is_ok for _, is_ok, *_ in answers} == {True, False}
    assert len({version for version, is_ok, *_ in answers if is_ok}) > 1


def plain(reasons):
    """The page names torch's CUDA wherever it names torch, and has its own order."""
    return sorted(re.sub(r" \((no CUDA|CUDA [\d.]+)\)", "", reason) for reason in reasons)
