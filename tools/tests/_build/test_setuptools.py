"""An unmodified setuptools project on torch's unstable ABI."""

import pytest

from helpers.building import PAIR
from helpers.projects import replace_in, wheelmill, wheelmill_json
from wheelmill._wheel.read import read_facts

AXES = ("--gpus", "9.0", "--python", PAIR.python, "--torch", PAIR.torch)


@pytest.mark.toolchain
def test_it_gets_a_label_a_pin_and_imports(sample_project):
    project = sample_project("legacy")
    (built,) = wheelmill_json(project, "build", ".", "--cuda", "12.8", *AXES)["wheels"]
    assert built["wheel"] == "legacy_ops-0.3+cu128.torch2.9-cp310-cp310-manylinux_2_28_x86_64.whl"
    facts = read_facts(project / built["path"])
    assert list(map(str, facts.distribution.requirements.all)) == [f"torch=={PAIR.torch}"]
    assert len(facts.libraries) == 1  # nothing of torch's was copied in
    imported, _ = wheelmill_json(project, "test")["results"]
    assert imported["outcome"] == "passed"
    assert imported["environment"] == {"python": PAIR.python, "torch": PAIR.torch}


def test_it_must_be_told_which_torch(sample_project):
    result = wheelmill(
        sample_project("legacy"), "build", ".", "--cuda=12.8", "--gpus=9.0", expect=2
    )
    assert "--torch 2.10.0" in result.stderr


@pytest.mark.integration
def test_a_torch_of_another_cuda_major_is_refused_where_no_index_has_its_twin(sample_project):
    result = wheelmill(sample_project("legacy"), "build", ".", "--cuda", "13.0", *AXES, expect=2)
    assert "is built for CUDA 12.8" in result.stderr


@pytest.mark.integration
@pytest.mark.parametrize("torch", ["2.13.0", "2.16.0"])
def test_newer_torches_build_a_project_that_asks_for_an_older_standard(sample_project, torch):
    project = sample_project("legacy")
    replace_in(project / "setup.py", 'twice.cu"]', 'twice.cu"], extra_compile_args=["-std=c++17"]')
    axes = ("--cuda", "13.0", "--gpus", "9.0", "--python", "3.14", "--torch", torch)
    (built,) = wheelmill_json(project, "build", ".", *axes)["wheels"]
    assert "C++20" in read_facts(project / built["path"]).record.adjustments["cxx-standard"]
    assert wheelmill_json(project, "test")["ok"]
