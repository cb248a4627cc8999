import pytest

from helpers.machines import HOPPER


@pytest.fixture
def doctor(cli):
    def run(*words, **changes):
        flags = [f"--{name}={value}" for name, value in (HOPPER | changes).items()]
        return cli("doctor", *words, *flags)

    return run


@pytest.fixture
def site(cli, wheels, tmp_path):
    dist = wheels.release(tmp_path / "dist", "1.0", requires=["torch>=2.9"])
    cli("index", dist, "--output", tmp_path / "site")
    return tmp_path / "site"
