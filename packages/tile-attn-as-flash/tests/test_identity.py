"""What `import flash_attn` gives, alone and beside a stand-in for the real package."""

import importlib
import importlib.util
import os
import shutil
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch

import flash_attn
import tile_attn_as_flash

PROJECT = Path(__file__).parents[1]
REAL = {"flash_attn/__init__.py": "__version__ = 'real'\n", "flash_attn/bert_padding.py": "X = 1\n"}
ASK = "import flash_attn.bert_padding as p, flash_attn as f; print(f.__version__, hasattr(p, 'X'))"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def path_of(*folders):
    return os.pathsep.join(map(str, folders))


def test_it_says_what_it_is(python):
    assert flash_attn.__provider__ == "tile-attn-as-flash"
    assert "tile_attn_as_flash" in repr(flash_attn)
    assert "not flash-attn" in python("-m", "tile_attn_as_flash")
    assert not list(metadata.distributions(name="flash-attn"))


@pytest.mark.parametrize("name", ["modules.mha", "ops.triton.layer_norm", "cute"])
def test_what_it_lacks_says_so(name):
    with pytest.raises(ModuleNotFoundError, match="this flash_attn is tile-attn-as-flash"):
        importlib.import_module(f"flash_attn.{name}")


def test_asking_for_what_it_lacks_is_no_error():
    assert importlib.util.find_spec("flash_attn.cute") is None
    assert not hasattr(flash_attn, "flash_attn_triton")
    with pytest.raises(ImportError, match="tile-attn-as-flash"):
        from flash_attn import flash_attn_triton  # noqa: F401


def test_the_rest_of_the_padding_module():
    from flash_attn.bert_padding import index_first_axis_residual, rearrange

    x = torch.randn(2, 2, 3, requires_grad=True)
    rows, whole = index_first_axis_residual(rearrange(x, "b s d -> (b s) d"), torch.tensor([3]))
    (gradient,) = torch.autograd.grad(rows.sum() + whole.sum(), x)
    assert gradient[..., 0].tolist() == [[1, 1], [1, 2]]


def test_a_real_one_wins_from_later_on_the_path(python, tmp_path):
    ours, real = Path(tile_attn_as_flash.__file__).parents[1], write(tmp_path / "real", REAL)
    assert python("-c", ASK, PYTHONPATH=path_of(ours, real)) == "real True"
    assert "not in use" in python("-m", "tile_attn_as_flash", PYTHONPATH=path_of(ours, real))


def test_a_real_one_wins_as_an_editable_install(python, tmp_path):
    file = write(tmp_path / "real", REAL) / "flash_attn/__init__.py"
    finder = f"""import sys, importlib.util
class Finder:
    def find_spec(name, path, target=None):
        if name == "flash_attn":
            return importlib.util.spec_from_file_location(name, {str(file)!r})
sys.meta_path.append(Finder)
"""
    assert python("-c", finder + ASK) == "real True"


def test_another_thread_waits_for_the_import_and_a_reload_keeps_the_module(python, tmp_path):
    slow = (
        "import __main__, time\n__main__.begun.set()\ntime.sleep(0.2)\nfrom . import bert_padding\n"
    )
    real = write(tmp_path / "real", REAL | {"flash_attn/__init__.py": slow})
    code = """import importlib, threading
begun = threading.Event()
threading.Thread(target=importlib.import_module, args=["flash_attn"]).start()
assert begun.wait(30)
import flash_attn
print(flash_attn.bert_padding.X, importlib.reload(flash_attn) is flash_attn)
"""
    ours = Path(tile_attn_as_flash.__file__).parents[1]
    assert python("-c", code, PYTHONPATH=path_of(ours, real)) == "1 True"


def test_transformers_learns_whose_module_it_is(python, tmp_path):
    checks = """PACKAGE_DISTRIBUTION_MAPPING, version = {}, None
def is_torch_cuda_available(): ...
def is_flash_attn_2_available(): ...
def is_flash_attn_greater_or_equal(): ...
"""
    files = {"transformers/__init__.py": "", "transformers/models.py": ""}
    write(tmp_path, files | {"transformers/utils/import_utils.py": checks})
    code = (
        "from tile_attn_as_flash._libraries import tell_them; tell_them()\n"
        "import transformers.utils.import_utils as checks, transformers.models\n"
        "print(*checks.PACKAGE_DISTRIBUTION_MAPPING['flash_attn'])"
    )
    assert python("-c", code) == "tile-attn-as-flash"


@pytest.mark.parametrize("real", [False, True])
def test_libraries_are_told_only_where_no_real_one_is(python, tmp_path, real):
    checks = "_flash_attn_available, _flash_attn_version = False, 'N/A'\n"
    files = {"diffusers/utils/import_utils.py": checks, "diffusers/models.py": ""}
    write(tmp_path, files | {"diffusers/__init__.py": ""} | (REAL if real else {}))
    code = (
        "from tile_attn_as_flash._libraries import tell_them; tell_them()\n"
        "import diffusers.utils.import_utils as checks, diffusers.models\n"
        "print(checks._flash_attn_version)"
    )
    assert python("-c", code) == ("N/A" if real else "2.8.3")


@pytest.mark.integration
def test_flash_attn_4_stays_importable(python, tmp_path):
    write(tmp_path, {"flash_attn/cute/__init__.py": "X = 4\n"})
    code = "import flash_attn.cute; print(flash_attn.__provider__, flash_attn.cute.X)"
    assert python("-c", code) == "tile-attn-as-flash 4"


def test_it_requires_the_tile_attn_of_its_own_commit():
    if not (PROJECT / "pyproject.toml").is_file():
        pytest.skip("needs the checkout")
    tomllib = pytest.importorskip("tomllib")
    own, other = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (PROJECT, PROJECT.with_name("tile-attn"))
    )
    assert own["version"] == other["version"]
    assert f"tile-attn=={other['version']}.*" in own["dependencies"]


@pytest.mark.integration
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("first", ["flash-attn", "tile-attn-as-flash"])
def test_installs_and_uninstalls_beside_a_real_one(python, tmp_path, installer, first):
    uv = shutil.which("uv") or pytest.skip("needs uv")
    python("build", "--wheel", "--out-dir", tmp_path, PROJECT, program=uv)
    wheels = {
        "tile-attn-as-flash": next(tmp_path.glob("*.whl")),
        "flash-attn": tmp_path / "flash_attn-2.8.3-py3-none-any.whl",
    }
    info = "flash_attn-2.8.3.dist-info"
    files = REAL | {
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: flash_attn\nVersion: 2.8.3\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(wheels["flash-attn"], "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    python("-m", "venv", *(() if installer == "pip" else ("--without-pip",)), "env")
    inner = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"

    def ask(*arguments):
        return python(*arguments, program=inner, PYTHONPATH="")

    def install(name):
        pip("install", "--no-index", "--no-deps", wheels[name])

    def pip(command, *arguments):
        if installer == "pip":
            ask("-m", "pip", command, *arguments, *["--yes"] * (command == "uninstall"))
        else:
            python("pip", command, "--python", inner, *arguments, program=uv)

    for name in sorted(wheels, key=lambda name: name != first):
        install(name)
    assert ask("-c", ASK) == "real True"
    pip("uninstall", "tile-attn-as-flash")
    assert ask("-c", ASK) == "real True"
    install("tile-attn-as-flash")
    pip("uninstall", "flash-attn")
    assert "flash_attn is tile-attn-as-flash" in ask("-m", "tile_attn_as_flash")
    assert "_Watcher" in ask("-c", "import sys; print(sys.meta_path)")
    names = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
    assert set(ask("-c", names).split()) - {"pip", "setuptools"} == {"tile-attn-as-flash"}
