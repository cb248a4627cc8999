"""Two versions of a real CUDA package, from its source to a working install."""

import shutil

import pytest

from helpers.projects import commit_all, git, replace_in, wheelmill, wheelmill_json
from helpers.servers import Installer

pytestmark = pytest.mark.integration
VERSIONS = ("1.0.0", "1.1.0")
VARIANTS = {"cu128-sm80": "cu128.sm80", "cu128": "cu128", "cu128-sm90": "cu128.sm90"}
WHAT_LOADED = """
import importlib.metadata as m, json, tiny
record = json.loads(m.distribution("tiny").read_text("wheelmill.json"))
print(m.version("tiny"), record["variant"], tiny.library is not None)
"""


def test_two_releases_reach_pip_and_uv(
    sample_project, pypiserver, serve, login, tmp_path, monkeypatch
):
    folder, server, deployed = sample_project(), pypiserver(), tmp_path / "deployed"
    site = serve(deployed)
    with (folder / "matrix.yaml").open("a") as matrix:
        matrix.write(f"release:\n  repository: {server.url}\n  index: {{url: '{site}'}}\n")
    for version in VERSIONS:
        replace_in(folder / "pyproject.toml", f'"{VERSIONS[0]}"', f'"{version}"')
        commit_all(folder)
        git(folder, "tag", f"v{version}")
        wheelmill(folder, "build", "--all")
        wheelmill(folder, "test")
        wheelmill(folder, "publish", "--upload")
        # As on a CI runner, nothing but what was published outlives a release.
        shutil.rmtree(deployed, ignore_errors=True)
        (folder / "site").rename(deployed)
        shutil.rmtree(folder / "dist")
    assert len(list(server.folder.iterdir())) == 6
    wheelmill(tmp_path, "verify", *deployed.glob("auto/tiny/*.whl"))

    monkeypatch.setenv("NV_VARIANT_PROVIDER_FORCE_SM_ARCH", "9.0")
    monkeypatch.setenv("NV_VARIANT_PROVIDER_FORCE_CUDA_DRIVER_VERSION", "12.8")
    hopper = ("--index", site, "--gpus", "H100", "--driver", "570")
    (advice,) = wheelmill_json(tmp_path, "doctor", *hopper)["packages"]
    for tool, index_flag in (("pip", "--index-url"), ("uv", "--default-index")):
        user = Installer(tool, tmp_path / tool, f"{server.url}simple/")
        user.install("tiny")
        assert user.evaluate(WHAT_LOADED) == "1.1.0 cu128 True"
        user.install("tiny==1.0.0")
        assert user.evaluate(WHAT_LOADED) == "1.0.0 cu128 True"
        for offer, label in (("smallest", "cu128.sm90"), ("recommended", "cu128")):
            user.paste(advice[offer][tool])
            assert user.evaluate(WHAT_LOADED) == f"1.1.0+{label} {label} True"
        user.paste(advice["auto"][tool]["command"])
        label = "cu128.sm90" if tool == "uv" else "cu128"
        assert user.evaluate(WHAT_LOADED) == f"1.1.0+auto {label} True"
        for variant, label in VARIANTS.items():
            for wanted, version in (("tiny<1.1", "1.0.0"), ("tiny", "1.1.0")):
                user.install(wanted, "--force-reinstall", index_flag, f"{site}{variant}/")
                assert user.evaluate(WHAT_LOADED) == f"{version}+{label} {label} True"
