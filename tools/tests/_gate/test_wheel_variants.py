"""Anyone's wheel variants, in `verify`, `inspect` and `doctor`."""

import json

import pytest

from helpers.variants import ARM
from helpers.verdicts import assert_sound, findings, only
from helpers.wheelcraft import LIBRARY, LINUX
from wheelmill._targets.label import WheelName

HEAD = {"$schema": "any", "default-priorities": {"namespace": ["nvidia", "x86_64"]}}


def described(gpus="90_real", cuda="12.0", label="gpu", **others):
    nvidia = {"sm_arch": gpus.split(), "cuda_version_lower_bound": [cuda]}
    return json.dumps({**HEAD, "variants": {label: {"nvidia": nvidia, **others}}})


@pytest.fixture
def variant(wheel, compiler):
    def make(text, gpus="9.0", label="gpu", flags=(), tag=LINUX):
        files = {LIBRARY: compiler.library(compiler.cuda("scale", gpus, *flags))} if gpus else {}
        if text is not None:
            files["demo-1.0.dist-info/variant.json"] = text
        path = wheel(files, tag=tag)
        return path.rename(path.with_stem(f"{path.stem}-{label}")) if label else path

    return make


@pytest.mark.parametrize(
    ("file", "build", "label"),
    [
        ("a-1-py3-none-any.whl", 0, None),
        ("a-1-2b-py3-none-any.whl", 2, None),
        ("a-1-py3-none-any-cu128.sm90.whl", 0, "cu128.sm90"),
        ("a-1-2-cp312-abi3-win_amd64-null.whl", 2, "null"),
    ],
)
def test_names(file, build, label):
    name = WheelName.parse(file)
    assert (name.build, name.variant, len(name.tags)) == (build, label, 1)


@pytest.mark.parametrize("file", ["a-1-b-py3-none-any.whl", "a-1-py3-none-any-GPU.whl"])
def test_other_names_are_still_refused(file):
    with pytest.raises(ValueError, match="build number"):
        WheelName.parse(file)


def test_sound_variants_pass(variant):
    assert_sound(variant(described()))
    assert_sound(variant(described("80_real 86_real"), "8.0"))
    assert_sound(variant(json.dumps({**HEAD, "variants": {"null": {}}}), None, "null"))


@pytest.mark.parametrize(
    ("text", "gpus", "kind", "words"),
    [
        (described("80_real 90_real"), "9.0", "gpus", "offers the wheel to 8.0 (A100), 8.6"),
        (described("100_real", "12.8"), "10.0a", "gpus", "offers the wheel to 10.3 (B300)"),
        (described(), None, "gpus", "offers the wheel to 9.0"),
        (described(cuda="11.8"), "9.0", "driver", "Raise the lower bound to 12.0"),
        (described("90_virtual"), "8.0+PTX", "driver", "Raise the lower bound to 12.8"),
        (described(label="other"), "9.0", "invalid", "says 'other'"),
        (None, "9.0", "invalid", "is missing"),
        ("{", "9.0", "invalid", "is not valid"),
        ("[" * 100_000, "9.0", "invalid", "nested too deeply"),
        (json.dumps({**HEAD, "variants": {}}), "9.0", "invalid", "has 0 variants"),
        (described(x86_64={"level": "v3"}), "9.0", "invalid", "not a list of words"),
        (described(blas={"library": ["mkl"]}), "9.0", "invalid", "lacks the namespace 'blas'"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_false_or_malformed_variant_fails(variant, text, gpus, kind, words):
    assert words in only("error", f"variant/{kind}", variant(text, gpus))


def test_a_variant_that_was_renamed_to_a_plain_wheel_fails(variant):
    only("error", "variant/invalid", variant(described(), label=None))


def test_what_is_only_doubtful_is_a_warning(variant):
    assert "90a_real" in only(
        "warning", "variant/unknown-gpu", variant(described("90_real 90a_real"))
    )
    found = findings(variant(described("80_real"), "8.0", tag=ARM))
    (on_orin,) = (finding for finding in found if finding.check == "variant")
    assert (on_orin.severity, "Jetson Orin" in on_orin.message) == ("warning", True)


def test_an_unknown_feature_is_reported_as_skipped(cli, variant):
    _, text = cli("verify", variant(described(x86_64={"level": ["v3"]})))
    assert "skipped: variant: nothing is known of x86_64 :: level." in text


def test_inspect_and_doctor_read_a_variant(cli, variant):
    path = variant(described(), "8.0;9.0")
    assert "gpu: cuda_version_lower_bound 12.0, sm_arch 90_real" in cli("inspect", path)[1]
    shown = cli("inspect", path, "--json")[1]["wheel_variant"]
    assert shown["properties"] == json.loads(described())["variants"]["gpu"]
    for gpu, is_passed_over in (("9.0", False), ("8.0", True)):
        code, text = cli("doctor", path, "--gpus", gpu, "--driver", "570")
        assert (code, "installers do not take here" in text) == (0, is_passed_over)
