import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from wheelmill._targets.platform import LINUX_X86_64, WINDOWS
from wheelmill._wheel.requirements import Requirements, TorchRange


@pytest.mark.parametrize(
    ("text", "pin", "is_one_series", "allows_2_8"),
    [
        ("==2.10.0", "2.10.0", True, False),
        ("==2.10", "2.10.0", True, False),
        ("==2.10.0+cu128", "2.10.0", True, False),
        ("===2.10.0", "2.10.0", True, False),
        (">=2.8.1,<2.8.2", "2.8.1", True, True),
        ("~=2.10.0", None, True, False),
        ("==2.10.*", None, True, False),
        (">2.8", None, False, True),
        (">=2.9,<2.11", None, False, False),
        (">=2.45", None, False, False),
        ("", None, False, True),
    ],
)
def test_ranges_of_torch(text, pin, is_one_series, allows_2_8):
    allowed = TorchRange(SpecifierSet(text))
    assert (allowed.pin, allowed.is_one_series) == (pin, is_one_series)
    assert allowed.allows_older_than(Version("2.9")) == allows_2_8


@pytest.mark.parametrize(
    ("platform", "python", "ranges"),
    [
        (LINUX_X86_64, ">=3.10", ["torch<2.12,>=2.9", "torch>=2.9"]),
        (LINUX_X86_64, ">=3.11", ["torch>=2.9"]),
        (WINDOWS, ">=3.11", ["torch!=2.10.0,>=2.9"]),
    ],
)
def test_markers_are_judged_where_the_wheel_installs(platform, python, ranges):
    texts = [
        "Torch>=2.9",
        'torch<2.12; python_version < "3.11"',
        'torch!=2.10.0; platform_machine == "AMD64"',
        'torch==1.0; extra == "old"',
    ]
    pythons = SpecifierSet(python).to_range()
    required = Requirements(tuple(map(Requirement, texts)), platform, pythons)
    assert list(map(str, required.torch)) == ranges
