import pytest

from helpers.verdicts import refused
from wheelmill._base.errors import InputError
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import format_targets

SOUND = """\
packages: [.]
cuda: [12.8, 13.0]
gpus:
  sm80: [8.0, 8.6]
  sm90: 9.0
size: {all: 25 MB}
torch:
  supported: ">=2.9"
tests:
  - {python: 3.10, torch: 2.10}
"""


def load(tmp_path, content):
    path = tmp_path / "matrix.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_matrix(path).spec


@pytest.mark.parametrize(
    "content",
    [
        SOUND,
        SOUND.replace("\n", "\r\n").encode("utf-8-sig"),
        SOUND.encode("utf-16"),
        f"---\n{SOUND}...\n",
        SOUND.replace("[8.0, 8.6]", "8.0;8.6").replace("[12.8, 13.0]", "12.8 13.0"),
        SOUND.replace("[8.0, 8.6]", '\n    - sm_80\n    - "86"').replace("[.]", "."),
        SOUND.replace("[12.8, 13.0]", "[cu128, 13.0.1]").replace("3.10,", "3.10.4,"),
        SOUND.replace("[8.0, 8.6]", "A100, RTX 3090") + "schema: 1.0\n",
        SOUND + "platforms: [x86_64, linux-x86_64]\n",
        SOUND + "exclude:\n  # - {cuda: 13.0}\n",
    ],
)
def test_values_mean_what_was_typed(tmp_path, content):
    spec = load(tmp_path, content)
    assert spec.cuda == (Cuda(12, 8), Cuda(13, 0))
    assert format_targets(spec.groups["sm80"]) == "8.0;8.6"
    assert [(pair.python, pair.torch) for pair in spec.tests] == [("3.10", "2.10.0")]
    assert spec.size.all == 25_000_000


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("cuda:", "cdua:", r":2: Unknown key 'cdua'. Did you mean 'cuda'\?"),
        ("python:", "pyhton:", r":10: Unknown key 'pyhton'. Did you mean 'python'\?"),
        ("sm90: 9.0", "sm90: 9", r":5: '9' is not a GPU. Did you mean '9.0'\?"),
        ("[8.0, 8.6]", "\n    - 8.0\n    - ampere", r":6: 'ampere' is not a GPU"),
        ("sm90: 9.0", "sm80: 9.0", r":5: 'sm80' is also on line 4"),
        ("sm90: 9.0", "sm_90: 9.0", r":5: 'sm_90' is not a group name"),
        ("sm90: 9.0", "all: 9.0", r":5: 'all' names the wheel that holds every group"),
        ("sm90: 9.0", "sm90: 8.0", r":5: The name sm90 promises GPU 9.0"),
        ("sm90: 9.0", "sm100f: 10.0a", r":5: The name sm100f promises GPU 10.3"),
        ("sm90: 9.0", "custom: 9.0", r":5: 'custom' names .* never published"),
        ("sm90: 9.0", "pure: 9.0", r":5: 'pure' names the wheel with no GPU code"),
        ("sm90: 9.0", "sm90: compute_90-real", r":5: 'compute_90-real' asks for PTX"),
        ("size: {all: 25 MB}", "exclude: [{cuda: 13.0, gpus: []}]", r":6: 'gpus' is empty"),
        ("size: {all: 25 MB}", "exclude:\n- cuda: 13.0\n  gpus:", r":8: 'gpus' is empty"),
        ("size: {all: 25 MB}", "platforms:\n  linux-aarch64: []", r":7: .* has no CUDA version"),
        ("size: {all: 25 MB}", "platforms:\n  x86_64: 12.8\n  linux-x86_64: 13.0", r":8: .*twice"),
        ("size: {all: 25 MB}", "[a]: b", r":6: .*as a key"),
        ("sm90: 9.0", "sm90:", r":5: The GPU list is empty"),
        ("13.0]", "11.8]", r":2: wheelmill cannot build with CUDA 11.8.* Use 12.1 or later"),
        ("13.0]", "12.7]", r":2: CUDA '12.7' is no release of NVIDIA's. Use 12.1, .* 13.5"),
        ("13.0]", "12]", r":2: CUDA '12' names no minor version"),
        ("13.0]", "14]", r":2: CUDA '14' names no minor version"),
        ("13.0]", "12.8]", r":2: CUDA 12.8 is listed twice"),
        ("25 MB", "25", r":6: '25' is not a size"),
        ('">=2.9"', ">=2.9", r":8: .* in quotes"),
        ("3.10,", "3.1,", r":10: '3.1' is not a Python version"),
        ("torch: 2.10}", "torch: 2.8}", r":10: torch 2.8.0 is outside '>=2.9'"),
        ("  sm90", "\tsm90", r":5: .*Use spaces"),
        ("  sm90: ", "  sm90:\u00a0", r":\d: .*no-break space"),
        ("cuda: [12.8, 13.0]\n", "", r":1: The key 'cuda' is missing"),
        ("size: {all: 25 MB}", "size: 25 MB", r":6: 'size' takes `key: value` entries"),
        ("size: {all: 25 MB}", "platforms: [linux-x86]", r":6: .*Did you mean 'linux-x86_64'"),
        ("size: {all: 25 MB}", "exclude: [{gpus: sm9}]", r":6: .*Did you mean 'sm90'"),
        ("size: {all: 25 MB}", "default: {cuda: 12.6}", r":6: CUDA 12.6 is not under 'cuda'"),
        ("size: {all: 25 MB}", "engine: docker", r":6: .*'native' or 'cibuildwheel'"),
        ("size: {all: 25 MB}", "schema: 2", r":6: .*Upgrade wheelmill"),
        ("size: {all: 25 MB}", "size: &loop [*loop]", r"nested too deeply"),
    ],
)
def test_a_mistake_gets_its_line_and_a_fix(tmp_path, old, new, complaint):
    assert old in SOUND
    with pytest.raises(InputError, match=f"matrix.yaml.*{complaint}"):
        load(tmp_path, SOUND.replace(old, new))


@pytest.mark.parametrize("content", [b"", b"- a\n", b"\xff\x00\x01", b"a: \x00"])
def test_a_file_that_is_no_matrix(tmp_path, content):
    with refused("bad-syntax", r"matrix\.yaml"):
        load(tmp_path, content)


def test_size_has_a_stated_limit_with_aliases_written_out(tmp_path):
    lines = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(9))]
    for content in ("\n".join(lines), SOUND + "# a comment\n" * 2_000_000):
        with refused("too-large", "limit of 1 MB"):
            load(tmp_path, content)
    assert load(tmp_path, SOUND.replace("cuda: [", "cuda: &all [") + "platforms: {x86_64: *all}")
