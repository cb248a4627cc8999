"""Precompile a small package with this environment's Triton, and launch it with no GPU."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import types

import wheelmill
from wheelmill._base.files import PAYLOADS
from wheelmill._build.triton import Shipment, gpu_orders
from wheelmill._targets.gpus import Arch

_HEAD = "import os\nimport torch\nimport triton\nimport triton.language as tl\n"
_CPU = -1  # what get_device() gives
_INTERPRET = "TRITON_INTERPRET"  # tile-attn's tests set it for the whole run


def write_package(site, name, **modules):
    """Each module gets the usual imports."""
    (package := site / name).mkdir(parents=True)
    (package / "__init__.py").touch()
    wheelmill.triton(package)
    for module, text in modules.items():
        marker = f"from {name}._precompiled import precompiled\n"
        (package / f"{module}.py").write_text(_HEAD + marker + textwrap.dedent(text))
    shutil.copytree(PAYLOADS, site / "payloads", dirs_exist_ok=True)
    return package


def answer_of(package, gpu, served=(), configs=None, **env):
    """Run the package's module `script`."""
    site = package.parent
    (site / "store").mkdir(exist_ok=True)
    orders = {
        "gpu": gpu_orders(Arch.from_number(gpu)),
        "served": served,
        "configs": configs or {},
        "jobs": 1,
    }
    orders |= {"script": str(package / "script.py"), "store": "store", "answer": "answer.json"}
    orders |= {"kernels_module": f"{package.name}._precompiled_kernels"}
    (site / "orders.json").write_text(json.dumps(orders | {"tools": "", "is_clean": False}))
    env = os.environ | {"TRITON_CACHE_DIR": str(site / "cache"), "CC": "/bin/false", **env}
    env.pop(_INTERPRET, None)
    command = [sys.executable, "-m", "payloads.triton_compile", "orders.json"]
    done = subprocess.run(command, cwd=site, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads((site / "answer.json").read_text()) | {"said": done.stdout}


def precompile(package, gpus=(80,), configs=None):
    shipment, kernels = Shipment("script.py", configs or {}), package / "_precompiled_kernels"
    for gpu in gpus:
        served = shipment.served_on(Arch.from_number(gpu))
        shipment.add(Arch.from_number(gpu), answer_of(package, gpu, served, configs))
    shutil.copytree(PAYLOADS / "triton_runtime", kernels)
    for name, content in shipment.files():
        (kernels / name).parent.mkdir(exist_ok=True)
        (kernels / name).write_bytes(content)
    return shipment


def import_afresh(package, monkeypatch, gpu=(8, 0), shared_memory=99 * 1024):
    """The package, with a driver that takes the CPU for that GPU, and notes each launch."""
    for name in [name for name in sys.modules if name.partition(".")[0] == package.name]:
        del sys.modules[name]
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.delenv(_INTERPRET, raising=False)
    driver, launches = importlib.import_module(f"{package.name}._precompiled_kernels.driver"), []

    def load(device, cubin, entry, threads, shared, size):
        def launch(*given):
            launches.append(types.SimpleNamespace(grid=given[:3], parameters=given[3], cubin=cubin))

        return types.SimpleNamespace(launch=launch)

    driver.current_device, driver.Function = lambda: _CPU, load
    driver.capability, driver.shared_memory = lambda _: gpu, lambda _: shared_memory
    return importlib.import_module(f"{package.name}._precompiled").precompiled, launches
