"""An unmodified setuptools project on torch's unstable ABI."""

import pytest

from helpers.projects import REPOSITORY, wheelmill, wheelmill_json
from wheelmill._project.matrix import load_matrix
from wheelmill._wheel.read import read_facts

# The matrix's first test pair, so that this torch is installed once for both.
PAIR = load_matrix(REPOSITORY / "matrix.yaml").spec.tests[0]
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
def test_a_torch_of_another_cuda_major_is_refused(sample_project):
    result = wheelmill(sample_project("legacy"), "build", ".", "--cuda", "13.0", *AXES, expect=2)
    assert "is built for CUDA 12.8" in result.stderr
