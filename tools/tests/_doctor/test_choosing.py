"""Which release `doctor --index` names."""

import pytest

from helpers.sites import Farm


@pytest.fixture
def farm(tmp_path):
    farm = Farm(tmp_path)
    farm.add("0.1", tag="py3-none-any")
    farm.add("1.0+cu128", "7.5;9.0", torch="==2.9.*")
    farm.add("2.0+cu128", "9.0", torch="==2.10.*")
    farm.add("2.0", tag="py3-none-any")
    return farm


@pytest.fixture
def ask(doctor, farm):
    def run(*words, **changes):
        code, said = doctor("--index", farm.write(), *words, **changes)
        return code, said["packages"][0] if words else said

    return run


def test_the_newest_release_is_named_where_it_fits(ask):
    code, package = ask("--json")
    assert (code, package["version"], package["passed_over"]) == (0, "2.0", {})


def test_an_older_release_is_named_with_why_the_later_ones_do_not_fit(ask, farm):
    farm.add("2.1+cu128", "9.0", torch="==2.10.*")
    farm.add("3.0+cu130", "9.0", torch=">=2.9")
    code, text = ask(torch="2.9.1+cu128")
    assert code == 0
    assert "demo 3.0 is newer, but does not fit:\n  On the H100 (9.0) it needs driver 580" in text
    assert "demo 2.1, 2.0 are newer, but do not fit:\n  It needs torch==2.10.*, and this" in text
    assert 'pip install "demo==1.0+cu128"' in text


def test_an_early_release_with_no_gpu_code_does_not_count_as_fitting(ask):
    code, package = ask("--json", gpus="V100")
    assert (code, package["version"], package["recommended"]["variant"]) == (1, "2.0", "pure")


def test_a_release_whose_gpu_wheels_are_yanked_is_passed_over(ask, farm):
    farm.add("3.0+cu128", "9.0", listing={"yanked": "Wrong sums"})
    farm.add("3.0", tag="py3-none-any")
    code, package = ask("--json")
    assert (code, package["version"], list(package["passed_over"])) == (0, "2.0", ["3.0"])


def test_a_later_release_that_needs_no_gpu_code_fits(ask, farm):
    farm.add("3.0", tag="py3-none-any")
    code, package = ask("--json")
    assert (code, package["version"]) == (0, "3.0")


def test_windows_is_told_that_pypi_has_no_torch_for_its_gpu(ask, farm):
    farm.add("3.0+cu128", "9.0", torch=">=2.9", tag="py3-none-win_amd64")
    assert "Windows has no CUDA" in ask(platform="windows", torch="none")[1]
    assert "Windows has no CUDA" not in ask(platform="windows")[1]
