import pytest


@pytest.fixture
def index(cli, tmp_path):
    """Run `wheelmill index`, which must succeed. Gives the folder, and keeps what it said."""

    def run(*words, output="site"):
        code, text = cli("index", *words, "--output", tmp_path / output)
        assert code == 0, text
        run.text = text
        return tmp_path / output

    return run
