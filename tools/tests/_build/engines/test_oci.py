import sysconfig

import pytest
from cibuildwheel.oci_container import OCIContainerEngineConfig

from wheelmill._base.errors import InputError
from wheelmill._build.engines.container import SETTING, Containers, find_containers


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Put programs of these names on PATH. They are found, and never run."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(SETTING, raising=False)
    suffix = sysconfig.get_config_var("EXE")
    return lambda *names: [(tmp_path / f"{name}{suffix}").touch(0o755) for name in names]


@pytest.mark.parametrize(
    ("programs", "setting", "chosen"),
    [
        (["docker", "podman"], "", "docker"),
        (["podman"], "", "podman"),
        (["docker", "podman"], "podman; create_args: --name=docker", "podman"),
        (["docker", "podman"], "name: podman;", "podman"),
    ],
)
def test_choice(installed, monkeypatch, programs, setting, chosen):
    installed(*programs)
    monkeypatch.setenv(SETTING, setting)
    assert find_containers().program == chosen


@pytest.mark.parametrize(
    ("setting", "message"),
    [("", "needs Docker or podman"), ("podman", "podman is not on PATH"), ("lxc", "must start")],
)
def test_refusals(installed, monkeypatch, setting, message):
    monkeypatch.setenv(SETTING, setting)
    with pytest.raises(InputError, match=message):
        find_containers()


@pytest.mark.parametrize("field", ["create_args", "create-args"])
def test_cibuildwheel_reads_our_arguments_as_written_after_the_users(field):
    ours = ["--env=CUDAARCHS=80-real;90", '--env=TEXT=it\'s $(not) a "shell" # {x}\n\\: é']
    setting = Containers("podman", f"podman; {field}: --memory 4g").setting_with(ours)
    config = OCIContainerEngineConfig.from_config_string(setting)
    assert config.create_args == ("--memory", "4g", *ours)
    assert config.disable_host_mount
