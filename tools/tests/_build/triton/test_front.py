from helpers.projects import REPOSITORY


def test_tile_attn_holds_the_file_that_the_command_writes(cli, tmp_path):
    (tmp_path / "__init__.py").touch()
    assert cli("triton", tmp_path)[0] == 0
    committed = REPOSITORY / "packages/tile-attn/src/tile_attn/_precompiled.py"
    assert (tmp_path / "_precompiled.py").read_text() == committed.read_text()
