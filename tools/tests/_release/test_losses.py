import pytest
from packaging.version import Version

from wheelmill._index.entry import Entry
from wheelmill._release.preflight import find_losses, previous_release


def entry(label, *gpus, platform="manylinux_2_28_x86_64", tag="py3-none", driver=525, **needs):
    file = f"demo-1.0+{label}-{tag}-{platform}.whl"
    profile = {"gpus": {gpu: {"level": "native", "driver": driver} for gpu in gpus}, **needs}
    return Entry(file=file, sha256="0" * 64, size=1, profile=profile)


BEFORE = [entry("cu126", "8.0", "9.0"), entry("cu128", "8.0", "9.0", "99.0")]
ARM = entry("cu128", "9.0", platform="manylinux_2_28_aarch64")


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        (BEFORE, [*BEFORE, ARM], []),
        (BEFORE, [entry("cu130", "8.0", "9.0", "99.0")], []),
        ([*BEFORE, ARM], BEFORE, [("linux-aarch64", "the release")]),
        (
            BEFORE,
            [entry("cu130", "8.0", "9.0", "99.0", driver=580)],
            [("driver-525", "the release")],
        ),
        (BEFORE, [*BEFORE, entry("cu130", "8.0", driver=580)], []),
        (
            [entry("cu128", python=">=3.10")],
            [entry("cu128", python=">=3.11")],
            [("python-3.10", "the release")],
        ),
        (
            [entry("cu128", tag=f"{python}-{python}") for python in ("cp311", "cp312")],
            [entry("cu128", tag=f"{python}-{python}") for python in ("cp312", "cp313")],
            [("python-3.11", "the release")],
        ),
        ([entry("cu128", tag="cp311-cp311")], [entry("cu128", tag="cp310-abi3")], []),
        (
            [entry("cu128", torch=">=2.9")],
            [entry("cu128", torch=">=2.10")],
            [("torch-2.9", "the release")],
        ),
        ([entry("cu128", torch=">=2.10")], [entry("cu128", torch=">=2.9")], []),
        (
            [entry(f"cu128.torch2.{minor}", torch=f"==2.{minor}.0") for minor in (9, 10)],
            [entry(f"cu128.torch2.{minor}", torch=f"==2.{minor}.0") for minor in (10, 11)],
            [("torch-2.9.0", "the release")],
        ),
        (
            [entry("cu128", links_driver=False)],
            [entry("cu128", links_driver=True, glibcxx="3.4.30")],
            [("no-driver", "the release"), ("glibcxx-3.4.30", "the release")],
        ),
        # The first catalogs lack these keys, and knew no driver after 595.
        ([entry("cu128")], [entry("cu128", links_driver=True, glibcxx="3.4.30")], []),
        (
            [entry("cu134", "9.0", cuda="13.4", driver=595)],
            [entry("cu134", "9.0", cuda="13.4", driver=615, links_driver=False)],
            [],
        ),
        (
            [entry("cu132", "9.0", cuda="13.2", driver=595)],
            [entry("cu134", "9.0", cuda="13.4", driver=615, links_driver=False)],
            [("driver-595", "the release")],
        ),
        (BEFORE, BEFORE[:1], [("later-gpus", "the release")]),
        (BEFORE, [entry("cu126", "9.0"), BEFORE[1]], [("8.0", "cu126")]),
        (
            [entry("cu128", "9.0")],
            [entry("cu128", "9.0", platform="manylinux_2_34_x86_64")],
            [("glibc-2.28", "the release")],
        ),
    ],
)
def test_losses(old, new, lost):
    assert [(loss.word, where) for loss, where in find_losses(old, new).items()] == lost


@pytest.mark.parametrize(("version", "previous"), [("1.10", "1.9"), ("1.0", "1.0rc1"), ("0.1", "")])
def test_the_previous_release_is_the_last_final_one(version, previous):
    versions = ("1.0rc1", "1.0", "1.9", "1.10.dev1", "2.0")
    files = [f"demo-{v}+cu128-py3-none-any.whl" for v in versions]
    others = ["demo-1.9.5.tar.gz", "other-1.9.5-py3-none-any.whl"]
    expected = [f"demo-{previous}+cu128-py3-none-any.whl"] if previous else []
    assert previous_release([*files, *others], "demo", Version(version)) == expected
