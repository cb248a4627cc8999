"""What real uv and pip take from the index `auto`. uv has NVIDIA's provider built in."""

import pytest

from helpers.releases import Wheels
from helpers.servers import Installer
from helpers.variants import ARM, EVERY_GPU, grouped_release
from wheelmill._cli import main
from wheelmill._index.catalog import read_catalog

pytestmark = pytest.mark.integration
DRIVERS = {"11.8": "520", "12.2": "535", "12.8": "570", "13.0": "580"}
FLAGS = ("--preview-features", "wheel-variants")


@pytest.fixture(scope="module")
def site(wheels, compiler_for, tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    grouped_release(wheels, folder / "dist")
    grouped_release(Wheels(compiler_for("13.0")), folder / "dist", cuda="cu130")
    wheels.make(folder / "dist", "1.0", None)
    # These would rank higher than any other on a 7.5, and on a CUDA 12.2 driver.
    wheels.make(folder / "dist", "1.0+cu128.sm75", "7.5", tag=ARM)
    wheels.make(folder / "dist", "1.0+cu128", "7.5", tag=ARM)
    assert main(["index", str(folder / "dist"), "--output", str(folder / "site")]) == 0
    return folder / "site"


@pytest.fixture
def user(serve, tmp_path, monkeypatch):
    def on(tool, gpu, cuda):
        monkeypatch.setenv("NV_VARIANT_PROVIDER_FORCE_SM_ARCH", gpu)
        monkeypatch.setenv("NV_VARIANT_PROVIDER_FORCE_CUDA_DRIVER_VERSION", cuda)
        folder = tmp_path / f"venv{len(list(tmp_path.iterdir()))}"
        return Installer(tool, folder, serve(tmp_path / "no-packages"))

    return on


def source_of(user):
    code = "import importlib.metadata as m; print(m.distribution('demo').read_text('{}'))"
    return user.evaluate(code.format("wheelmill-source.txt")).split("-")[1]


@pytest.mark.parametrize(
    ("gpu", "cuda", "label"),
    [
        ("8.6", "12.8", "cu128.sm80"),
        ("8.6", "13.0", "cu130.sm80"),
        ("9.0", "12.2", "cu128.sm90"),
        ("9.0", "12.8", "cu128.sm90"),
        ("9.0", "13.0", "cu130.sm90"),
        ("12.0", "12.8", "cu128.sm120"),
        ("12.0", "13.0", "cu130.sm120"),
        ("7.5", "13.0", "cu128"),  # no group has it
    ],
)
def test_uv_takes_the_wheel_for_the_machine_as_doctor_says(
    cli, site, serve, user, gpu, cuda, label
):
    machine = ("--gpus", gpu, "--driver", DRIVERS[cuda])
    advice = cli("doctor", "--index", serve(site), *machine, "--json")[1]["packages"][0]["auto"]
    (uv := user("uv", gpu, cuda)).paste(advice["uv"]["command"])
    assert source_of(uv) == f"1.0+{label}"
    (foretold,) = (
        copy for copy in read_catalog(site).auto if [copy.file] == advice["uv"]["wheels"]
    )
    assert f"+{label}-" in foretold.source


@pytest.mark.parametrize(("gpu", "cuda"), [("9.0", "11.8"), ("7.0", "12.8")])
def test_a_machine_that_nothing_serves_gets_no_variant(cli, site, serve, user, gpu, cuda):
    (uv := user("uv", gpu, cuda)).install("demo", "--index", f"{serve(site)}auto/", *FLAGS)
    assert source_of(uv) == "1.0+cu128"
    code, report = cli(
        "doctor", "--index", site, "--gpus", gpu, "--driver", DRIVERS[cuda], "--json"
    )
    assert (code, report["packages"][0]["auto"]) == (1, None)


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_other_installers_take_the_plain_wheel(site, serve, user, tool):
    (other := user(tool, "9.0", "13.0")).install("demo", "--extra-index-url", f"{serve(site)}auto/")
    assert source_of(other) == "1.0+cu128"


def test_a_platform_with_no_gpu_wheel_gets_the_pure_one(site, serve, user):
    words = ("demo==1.0+auto", "--index", f"{serve(site)}auto/", "--python-platform", "macos")
    (uv := user("uv", "9.0", "13.0")).install(*words, *FLAGS)
    assert source_of(uv) == "1.0"


def test_a_yanked_variant_is_passed_over_under_the_pin(cli, wheels, serve, user, tmp_path):
    dist, site = grouped_release(wheels, tmp_path / "dist"), tmp_path / "site"
    cli("index", dist, "--output", site, "--yank", "1.0+cu128.sm90")
    words = ("demo==1.0+auto", "--index", f"{serve(site)}auto/", *FLAGS)
    (uv := user("uv", "9.0", "12.8")).install(*words)
    assert source_of(uv) == "1.0+cu128"


@pytest.mark.parametrize(
    ("tool", "cuda", "label"),
    [
        ("uv", "12.6", "cu126.sm90"),
        ("uv", "12.8", "cu128.sm90"),
        ("uv", "11.8", "cu128"),
        ("pip", "12.8", "cu128"),
    ],
)
def test_wheels_that_are_added_later_count(cli, wheels, serve, user, tmp_path, tool, cuda, label):
    for toolkit, gpus in (("cu126", "9.0"), ("cu128", EVERY_GPU)):
        wheels.make(tmp_path / toolkit, f"1.0+{toolkit}", gpus)
        wheels.make(tmp_path / toolkit, f"1.0+{toolkit}.sm90", "9.0")
        cli("index", tmp_path / toolkit, "--output", site := tmp_path / "site")
    words = ("demo", "--extra-index-url", f"{serve(site)}auto/", *FLAGS * (tool == "uv"))
    (installer := user(tool, "9.0", cuda)).install(*words)
    assert source_of(installer) == f"1.0+{label}"
