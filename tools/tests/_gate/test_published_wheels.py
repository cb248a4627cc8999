"""Other people's wheels. The JSON file records what cuobjdump 13.0 finds in each."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from helpers.compiling import run
from wheelmill._base.files import sha256_file

pytestmark = pytest.mark.integration

WHEELS = json.loads(Path(__file__).with_name("published_wheels.json").read_text())
# Each was confirmed with readelf and the wheel's METADATA.
TRUE_ERRORS = {
    "bitsandbytes==0.48.1 manylinux_2_24_x86_64": {"platform-tag": 1},
    "bitsandbytes==0.48.1 win_amd64": {},
    "bitsandbytes==0.51.0 macosx_14_0_arm64": {},
    "nvidia-curand==10.4.0.35 manylinux_2_27_x86_64": {},
    "torchao==0.13.0 manylinux_2_24_x86_64": {
        "python-abi": 1,
        "torch-abi": 1,
        "python-source": 1,
    },
    "torchvision==0.25.0 manylinux_2_28_x86_64": {},
    "xformers==0.0.32.post2 manylinux_2_28_x86_64": {},
}


def key(entry):
    return f"{entry['requirement']} {entry['platform']}"


@pytest.fixture(params=WHEELS, ids=key)
def published(request):
    entry = request.param
    path = request.config.cache.mkdir("published-wheels") / entry["file"]
    if not path.exists():
        run(
            *(sys.executable, "-m", "pip", "download", entry["requirement"], "--no-deps"),
            *("--only-binary=:all:", "--python-version=3.11", "--platform", entry["platform"]),
            *("--dest", path.parent),
        )
    assert sha256_file(path) == entry["sha256"], f"{path} is not the recorded file: delete it"
    return path, entry


def test_inspect_finds_what_cuobjdump_does(cli, published):
    path, entry = published
    libraries = cli("inspect", path, "--json")[1]["libraries"]
    assert entry["images"] == {
        library["path"]: {f"{i['kind']} {i['arch']}": i["count"] for i in library["images"]}
        for library in libraries
    }


def test_verify_reports_only_true_errors(cli, published):
    path, entry = published
    found = cli("verify", path, "--json")[1]["findings"]
    assert Counter(f["check"] for f in found if f["severity"] == "error") == TRUE_ERRORS[key(entry)]
