"""What users are told of wheels for a torch off PyPI, a free-threaded Python or a new toolkit."""

from dataclasses import replace

import pytest
from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag

from wheelmill._advice.diagnosis import diagnose, torch_to_install_first
from wheelmill._diff import diff_wheels
from wheelmill._doctor.described import describe_machine
from wheelmill._profile.coverage import GpuSupport
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import Arch, parse_targets
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.requirements import TorchRange

LINUX = "manylinux_2_28_x86_64"


def remarks(profile, topic, **machine):
    machine = {"gpus": "9.0", "driver": "615", "platform": "linux-x86_64"} | machine
    return [r for r in diagnose(profile, describe_machine(**machine)) if r.topic == topic]


def pinned(torch, cuda, platform=LINUX):
    tags, ranges = parse_tag(f"cp312-cp312-{platform}"), (TorchRange(SpecifierSet(f"=={torch}")),)
    return Profile(tags, cuda=Cuda.parse(cuda), torch=ranges, torch_abi="unstable")


@pytest.mark.parametrize(
    ("profile", "folder"),
    [
        (pinned("2.10.0", "12.6"), None),
        (pinned("2.16.0", "13.0"), None),
        (pinned("2.10.0", "13.0"), "whl/cu130."),
        (pinned("2.16.0", "12.6"), "whl/cu126."),
        (pinned("2.10.0", "12.8", "win_amd64"), "whl/cu128."),
        (pinned("2.17.0.dev20261220", "13.2"), "whl/nightly/cu132."),
    ],
)
def test_a_torch_that_pypi_lacks_is_installed_first(profile, folder):
    advice = torch_to_install_first(profile)
    assert folder in advice if folder else advice is None


def test_a_pinned_wheel_needs_the_torch_of_its_own_major():
    builds = ("2.10.0+cu128", "2.10.0+cu130", "none")
    wrong, right, absent = (remarks(pinned("2.10.0", "13.0"), "torch", torch=t)[0] for t in builds)
    assert (wrong.status, right.status) == ("fails", "ok")
    assert "install one first" in absent.message


@pytest.mark.parametrize(
    ("tag", "statuses"),
    [
        ("cp314-cp314t", ["fails", "ok"]),
        ("cp314-cp314", ["ok", "fails"]),
        ("cp310-abi3", ["ok", "fails"]),
        ("py3-none", ["ok", "ok"]),
    ],
)
def test_the_two_builds_of_a_python_are_told_apart(tag, statuses):
    profile = Profile(parse_tag(f"{tag}-{LINUX}"))
    assert [remarks(profile, "python", python=p)[0].status for p in ("3.14", "3.14t")] == statuses


def test_one_build_of_a_python_does_not_make_up_for_the_other(wheel):
    usual, free = (read_facts(wheel(tag=f"cp314-cp314{t}-{LINUX}")) for t in ("", "t"))
    assert "Lost Python 3.14." in [change.message for change in diff_wheels(usual, free)]
    assert "Lost Python 3.14t." in [change.message for change in diff_wheels(free, usual)]


def test_a_driver_that_is_not_known_is_not_called_enough():
    by_ptx = {Arch(9, 0): GpuSupport("ptx", driver=615)}
    profile = Profile(frozenset(), parse_targets("80-virtual"), by_ptx, Cuda(13, 5))
    assert [remark.status for remark in remarks(profile, "driver")] == ["unknown"]
    assert remarks(profile, "driver", driver="580")[0].status == "fails"
    assert remarks(replace(profile, cuda=Cuda(13, 4)), "driver")[0].status == "ok"
    native = replace(profile, gpus={Arch(9, 0): GpuSupport("native", driver=580)})
    assert remarks(native, "driver")[0].status == "ok"
    assert remarks(replace(native, cuda=Cuda(14, 0)), "driver")[0].status == "unknown"
