"""Call the shim as a build does, with real compilers, Pythons and sccache."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from wheelmill._base.calls import Reporter
from wheelmill._base.files import empty_folder
from wheelmill._build.compile import sccache
from wheelmill._build.compile.compilers import install_shim
from wheelmill._build.compile.journal import Journal
from wheelmill._toolchain.toolchain import nvcc_options


def config_in(work, toolchain, cache):
    compilers = {"gcc": toolchain.cc, "g++": toolchain.cxx, "nvcc": toolchain.nvcc}
    return {
        "tools": {name: str(path) for name, path in compilers.items()},
        "nvcc_options": nvcc_options(toolchain.nvcc),
        **{"jobs": 4, "cpu_baseline": None},
        **{"work": str(work), "project": str(work / "src"), "cache": str(cache)},
        **dict.fromkeys(("sccache", "cross_runtime", "cxx_runtime", "torch"), ""),
        **{"link_flags": [], "off": [], "codes": ["sm_90"], "gpus": ["90"], "exceptions": []},
        "reach": {"90a": ["90"], "100a": ["100"], "100f": ["100", "103"]},
        **dict.fromkeys(("cxx_standard", "debug_symbols", "expects_kernels", "is_clean")),
        **{"may_ask": True, "rehearsal": None, "share": None},
    }


class Bench:
    """A work folder that is laid out anew for each call, and a compile cache that lasts."""

    def __init__(self, toolbox, toolchain, folder, client_env):
        self.toolbox, self.toolchain, self.client_env = toolbox, toolchain, client_env
        self.work, self.outside = folder / "work", empty_folder(folder / "outside")
        self.sccache = toolchain.prefix / "bin/sccache"

    def run(self, command, files, *, python="3.10", status=0, env=(), **changes):
        work, toolchain = empty_folder(self.work), self.toolchain
        tools, project = work / "cuda/bin", work / "src"
        for folder in (tools, project, work / "tmp"):
            folder.mkdir(parents=True)
        for name in ("as", "nm"):
            (tools / name).symlink_to(toolchain.tool(name))
        for name, text in files.items():
            (project / name).parent.mkdir(exist_ok=True)
            (project / name).write_text(text)
        config = config_in(work, toolchain, self.toolbox.cache.root)
        backend = SimpleNamespace(toolbox=self.toolbox, setup=SimpleNamespace(python=python))
        install_shim(tools, config | {"sccache": str(self.sccache)} | changes, backend)
        include = self.toolbox.python(python).parents[1] / f"include/python{python}"
        env = {**self.client_env, "PATH": f"{tools}:/usr/bin:/bin", **dict(env)}
        self._ask("--zero-stats")
        words = [*command.split(), f"-I{include}", "-o", "out"]
        env["TMPDIR"] = str(work / "tmp")
        done = subprocess.run(words, cwd=project, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        stats = json.loads(self._ask("--show-stats", "--stats-format=json"))["stats"]
        journal = Journal("sample", Reporter())
        journal.read(work)
        return SimpleNamespace(
            made=None if status else (project / "out").read_bytes(),
            said=done.stderr,
            misses=stats["cache_misses"]["counts"],
            outside=journal.outside_files,
            journal=journal,
        )

    def _ask(self, *arguments):
        return subprocess.check_output([self.sccache, *arguments], env=self.client_env)


@pytest.fixture
def bench(toolbox, toolchain_for, tmp_path):
    toolchain, store = toolchain_for("12.8"), {"SCCACHE_DIR": str(tmp_path / "sccache")}
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    with sccache.serve(toolchain.prefix / "bin/sccache", env, store, Reporter()) as client_env:
        yield Bench(toolbox, toolchain, tmp_path, dict(client_env))
