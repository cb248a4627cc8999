from helpers.projects import REPOSITORY
from helpers.verdicts import refused
from wheelmill._base.calls import Reporter
from wheelmill._plan.plan import make_plan
from wheelmill._plan.selection import Selection
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.platform import BUILD_PLATFORMS, LINUX_X86_64, WINDOWS


def labels(host=LINUX_X86_64, **selection):
    plan = make_plan(load_matrix(REPOSITORY / "matrix.yaml"))
    return [str(v.label) for v in Selection(**selection).variants(plan, host, Reporter())]


def test_each_flag_narrows_its_axis():
    assert labels(cudas=["12.8"], groups=["sm90"], platforms=["x86_64"]) == ["cu128.sm90"]
    assert labels(cudas=["cu128"], groups=["sm90"], packages=["Tile_Attn"]) == ["cu128.sm90"]
    assert labels(groups=["all"], platforms=["aarch64"]) == ["cu130"]
    assert labels(groups=["pure"], packages=["tile-attn"]) == ["pure"]
    assert labels(scope="pypi", platforms=["all"]) == ["cu128", "pure", "pure"]
    with refused("unknown-name", "no variant 'sm120' among the chosen"):
        labels(cudas=["12.6"], groups=["sm120"])


def test_a_pure_package_is_built_beside_any_cuda_version():
    assert labels(cudas=["12.6"]) == ["cu126.sm80", "cu126.sm90", "cu126", "pure"]
    assert labels(WINDOWS, packages=["tile-attn-as-flash"]) == ["pure"]


def test_the_whole_plan_is_what_the_host_can_build():
    assert [len(labels(host, scope="all")) for host in BUILD_PLATFORMS] == [21, 7, 2, 2, 2]
    with refused("wrong-machine"):
        labels(WINDOWS)
