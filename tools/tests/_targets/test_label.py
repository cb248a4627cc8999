import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import format_targets, parse_targets
from wheelmill._targets.label import Label, WheelName, cuda_in_name
from wheelmill._targets.toolkits import BUILD_TOOLKITS


@pytest.mark.parametrize(
    ("text", "cuda", "gpus", "torch", "cxx11_abi"),
    [
        ("cu128.sm90", Cuda(12, 8), "9.0", None, None),
        ("cu130.custom.sm86.sm100f.ptx120", Cuda(13, 0), "8.6;10.0f", None, None),
        ("cu128.torch2.10", Cuda(12, 8), "", Version("2.10"), None),
        ("cu12torch2.8cxx11abifalse", Cuda(12), "", Version("2.8"), False),
        ("pt28cu92", Cuda(9, 2), "", None, None),
        ("cpu", None, "", None, None),
    ],
)
def test_anyones_label_is_read(text, cuda, gpus, torch, cxx11_abi):
    label = Label(text)
    assert (label.cuda, format_targets(label.targets)) == (cuda, gpus)
    assert (label.torch, label.cxx11_abi) == (torch, cxx11_abi)


@pytest.mark.parametrize(
    ("name", "cuda"),
    [("cupy-cuda12x", Cuda(12)), ("nvidia-cublas-cu12", Cuda(12)), ("icu120", None)],
)
def test_cuda_in_a_packages_name(name, cuda):
    assert cuda_in_name(name) == cuda


@settings(derandomize=True, database=None)
@given(
    st.sampled_from(list(BUILD_TOOLKITS)),
    st.sampled_from(["all", "custom", "sm90", "hopper", "torch", "g2"]),
    st.sampled_from([None, "2.9.1", "2.10.0"]),
    st.sampled_from([None, "0123456789abcdef"]),
)
def test_our_label_reads_back_from_a_wheels_name(cuda, group, torch, commit):
    label = Label.of(cuda, group, parse_targets("9.0+PTX"), torch)
    version = label.added_to("1.0.dev1" if commit else "1.0", commit)
    read = WheelName.parse(f"a-{version}-py3-none-any.whl").label
    assert (read, read.cuda, read.group) == (label, cuda, group)
    assert read.torch == (torch and Version(torch.rpartition(".")[0]))
