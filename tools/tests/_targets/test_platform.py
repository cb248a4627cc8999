import pytest
from packaging.version import Version

from wheelmill._targets.platform import BUILD_PLATFORMS, Platform, parse_platform, tagged_libc


@pytest.mark.parametrize(
    ("tag", "name", "cpu", "libc"),
    [
        ("manylinux_2_28_x86_64", "linux-x86_64", "x86_64", "2.28"),
        ("manylinux2014_aarch64", "linux-aarch64", "aarch64", "2.17"),
        ("linux_x86_64", "linux-x86_64", "x86_64", None),
        ("musllinux_1_2_x86_64", "musllinux-x86_64", "x86_64", "1.2"),
        ("win_amd64", "windows-amd64", "x86_64", None),
        ("win32", "windows-x86", "i686", None),
        ("macosx_11_0_arm64", "macos-arm64", "aarch64", None),
        ("any", "any", None, None),
        ("pyodide_2024_0_wasm32", "pyodide_2024_0_wasm32", None, None),
    ],
)
def test_tags(tag, name, cpu, libc):
    platform = Platform.of_tag(tag)
    assert (str(platform), platform.cpu, tagged_libc(tag)) == (name, cpu, libc and Version(libc))


@pytest.mark.parametrize("platform", BUILD_PLATFORMS, ids=str)
def test_each_spelling_reads_back(platform):
    assert Platform.of_tag(platform.wheel_tag("2.28")) == platform
    assert parse_platform(str(platform).upper().replace("-", "_")) == platform
