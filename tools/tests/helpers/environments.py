"""A real virtual environment, with a small torch and packages that really load libraries."""

import os
import subprocess
import sysconfig
import venv

from helpers.importing import defining
from helpers.wheelcraft import make_wheel

LOAD = "import ctypes, os\nctypes.CDLL(os.path.join(os.path.dirname(__file__), {!r}), {})\n"


def symbol_of(torch):
    """A function that only this release of torch has."""
    return f"_ZN3c104In{torch.replace('.', '')[1:3].zfill(2)}Ev"


class Sandbox:
    """Wheels are published to a folder, which is all that its installers can see."""

    def __init__(self, folder, compiler, cli, monkeypatch, with_pip=False):
        self.prefix, self.index = folder / "an env", folder / "index"
        self.compiler, self._cli, self._monkeypatch = compiler, cli, monkeypatch
        self.index.mkdir()
        venv.create(self.prefix, symlinks=True, with_pip=with_pip)
        self.python, self.site = self.prefix / "bin/python", next(self.prefix.glob("lib/*/site-*"))
        self._installer = [self.python, "-m", "pip", "install"]
        if not with_pip:
            self._installer = ["uv", "pip", "install", "--python", self.python]
        variables = {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "UV_FIND_LINKS": self.index,
            "UV_DEFAULT_INDEX": self.index.as_uri(),
            "UV_CACHE_DIR": folder / "cache",
            "PIP_FIND_LINKS": self.index,
            "PIP_NO_INDEX": "1",
            "PIP_CONFIG_FILE": os.devnull,
            "VIRTUAL_ENV": self.prefix,
        }
        for name in ("LD_LIBRARY_PATH", "PYTHONPATH", "PIP_CONSTRAINT"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    def publish(self, name, version, files, module=None, **options):
        module = module or name.replace("-", "_")
        files = {f"{module}/{path}": content for path, content in files.items()}
        name = name.replace("-", "_")
        options = {"python": ">=3.9", "module": module} | options
        return make_wheel(self.index, files, name=name, version=version, **options)

    def publish_torch(self, version, cuda="'12.8'", needs=(), **options):
        library = defining(self.compiler, "libc10.so", symbol_of(version), needs=needs)
        files = {"__init__.py": LOAD.format("lib/libc10.so", "ctypes.RTLD_GLOBAL")}
        files |= {"version.py": f"cuda = {cuda}\n", "lib/libc10.so": library}
        return self.publish("torch", version, files, **options)

    def publish_extension(self, name, version, torch, code="{}", **options):
        """`code` is its __init__.py, with the load of its library in place of the braces."""
        library = self.compiler.calling(symbol_of(torch), needs=["libc10.so"])
        text = "import torch\n" + code.format(LOAD.format("_C.so", 0).replace("\n", "; ", 1))
        options = {"requires": [f"torch=={torch}"]} | options
        return self.publish(name, version, {"__init__.py": text, "_C.so": library}, **options)

    def install(self, *wheels):
        """One by one and as they are, which is how environments get broken."""
        for wheel in wheels:
            pin = "==".join(wheel.name.split("-")[:2])
            subprocess.run([*self._installer, "-q", "--no-deps", pin], check=True)

    def doctor(self, *words):
        return self._cli("doctor", *words)

    def faults(self, *words):
        return self._cli("doctor", *words, "--json")[1]["faults"]

    def mend(self, fault, which=0):
        """Run the commands in a real shell, and keep what they do to its variables."""
        script = "\n".join([*fault["mends"][which]["commands"], "env -0 >&3"])
        assert script.count("\n"), fault
        done = subprocess.run(
            ["bash", "-e", "-c", f"exec 3>&1 1>&2\n{script}"], stdout=subprocess.PIPE, check=True
        )
        after = dict(row.split("=", 1) for row in done.stdout.decode().split("\0") if row)
        for name in ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "CUDA_VISIBLE_DEVICES"):
            self._monkeypatch.delenv(name, raising=False)
            if name in after:
                self._monkeypatch.setenv(name, after[name])

    def error_of(self, code):
        done = subprocess.run([self.python, "-c", code], capture_output=True, text=True)
        return done.stderr if done.returncode else None
