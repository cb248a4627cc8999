"""Run a package's Triton script for each GPU, and add the cubins and a launcher to its wheel."""

import json
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

from wheelmill._base.calls import Written, public
from wheelmill._base.errors import InputError, StepError, listing
from wheelmill._base.files import PAYLOADS, AnyPath, code_digest, copy_file, digest, sha256_file
from wheelmill._base.process import run
from wheelmill._build.compile.backend import Backend, importable_torch, job_count, work_folder
from wheelmill._build.compile.journal import Journal
from wheelmill._build.sources.sdist import lay_out
from wheelmill._build.triton.shipment import Shipment
from wheelmill._plan.variant import CudaVariant
from wheelmill._project.snapshot import Snapshot
from wheelmill._targets.gpus import MODEL_OF, Arch, most_shared_memory
from wheelmill._targets.toolkits import gpus_named
from wheelmill._toolchain import needs
from wheelmill._toolchain.envs import Venv, locked_venv
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.facts import installed_path
from wheelmill._wheel.pack import repack
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.triton_manifest import FRONT_FILE, KERNELS_FOLDER

_PAYLOADS_NAME = "wheelmill_triton"
_TEMPLATE = PAYLOADS / "triton_front.py"


def with_triton_kernels(
    wheel: Path, variant: CudaVariant, tree: Snapshot, toolbox: Toolbox, is_clean: bool
) -> Path:
    """`tree` has the script, which an sdist need not hold."""
    declared = variant.package.declared
    pins = toolbox.pins.of(needs.triton(variant))
    tools = digest(pins, variant.python, declared.env, declared.passed_env(), code_digest())

    def fill(folder: Path) -> None:
        torch = importable_torch(variant, toolbox)
        more = _unpinned_dependencies(wheel, pins)
        venv = locked_venv(toolbox, needs.triton(variant), variant.python, torch, more)
        title = f"Compile the Triton kernels of {variant.name}"
        with work_folder(toolbox, variant.name) as work, toolbox.reporter.step(title) as progress:
            log = toolbox.cache.new_log(f"{variant.wheel.removesuffix('.whl')}-triton")
            journal = Journal(variant.name, toolbox.reporter)
            backend = Backend(toolbox, variant, work, log, progress, journal, is_clean=is_clean)
            lay_out(tree, backend)
            added = _Script(variant, backend, venv, wheel, tools).added_files()
            repack(wheel, folder / wheel.name, "-".join(wheel.name.split("-")[:2]), {}, added)

    inputs = (sha256_file(wheel), tree.digest, declared.triton, variant.torch, tools)
    name = f"{variant.name}-triton-{digest(inputs, variant.targets)}"
    return toolbox.cache.entry("wheels", name, fill, lambda _: not is_clean) / wheel.name


def _unpinned_dependencies(wheel: Path, pins: Sequence[Pin]) -> list[str]:
    """Those that only the build backend could tell, as from a setup.py."""
    distribution = read_facts(wheel).distribution
    pinned = {"torch", *(pin.name for pin in pins)}
    required = distribution.requirements.required if distribution else ()
    return [str(each) for each in required if canonicalize_name(each.name) not in pinned]


class _Script:
    def __init__(
        self, variant: CudaVariant, backend: Backend, venv: Venv, wheel: Path, tools: str
    ) -> None:
        assert variant.package.declared.triton
        self._declared, self._variant = variant.package.declared.triton, variant
        self._backend, self._venv, self._tools = backend, venv, tools
        self._site = backend.work / "site"
        self._kernels_folder = _front_in(wheel).with_name(KERNELS_FOLDER)
        _unpack(wheel, self._site)
        shutil.copytree(PAYLOADS, self._site / _PAYLOADS_NAME)

    def added_files(self) -> Mapping[str, Path]:
        """By their names in the wheel."""
        shipment = Shipment(self._declared.script, self._declared.configs)
        for gpu in gpus_named(self._variant.targets):
            shipment.add(gpu, self._run(gpu, shipment.served_on(gpu)))
        files = {
            f"{self._kernels_folder}/{path.name}": path
            for path in PAYLOADS.glob("triton_runtime/*.py")
        }
        for number, (name, content) in enumerate(shipment.files()):
            files[f"{self._kernels_folder}/{name}"] = path = self._backend.work / f"out/{number}"
            path.write_bytes(content)
        for note in shipment.notes:
            self._backend.toolbox.reporter.note_once(note, f"{self._variant.name}: {note}")
        return files

    def _run(self, gpu: Arch, served: list[str]) -> dict[str, object]:
        backend, script = self._backend, self._backend.project / self._declared.script
        store = backend.toolbox.cache.area("triton")
        store.mkdir(parents=True, exist_ok=True)
        orders = {
            "gpu": gpu_orders(gpu),
            "script": str(script),
            "kernels_module": installed_path(str(self._kernels_folder)).replace("/", "."),
            "configs": self._declared.configs,
            "served": served,
            "store": str(store),
            "tools": self._tools,
            "is_clean": backend.is_clean,
            "jobs": job_count(backend),
            "answer": str(answer := backend.work / f"answer-{gpu}.json"),
        }
        (orders_file := backend.work / "orders.json").write_text(json.dumps(orders), "utf-8")
        env = backend.env(self._venv) | {
            "TRITON_CACHE_DIR": str(backend.work / "triton"),
            "TRITON_DISABLE_LINE_INFO": "1",  # which would hold this folder's path
        }

        def show(line: str) -> None:
            backend.toolbox.reporter.output(line)
            if line.startswith("["):
                backend.progress(f"{gpu} {line}")

        command: list[str | Path] = [
            self._venv.python,
            "-m",
            f"{_PAYLOADS_NAME}.triton_compile",
            orders_file,
        ]
        what = f"Running {self._declared.script} for {gpu}"
        try:
            run(command, what=what, log=backend.log, env=env, cwd=self._site, on_line=show)
        except StepError as error:
            raise StepError(f"{error}\nhint: {_hint(str(error))}") from None
        return dict(json.loads(answer.read_bytes()))


def gpu_orders(gpu: Arch) -> dict[str, object]:
    name = MODEL_OF[gpu].names[0] if gpu in MODEL_OF else str(gpu)
    return {"major": gpu.major, "minor": gpu.minor, "name": name, "shared": most_shared_memory(gpu)}


def _hint(error: str) -> str:
    if "No module named" in error:
        return "Add what the script imports to `requires` under [tool.wheelmill.triton]."
    return "The script runs with no GPU. Its tensors are on the CPU, and kernels write nothing."


def _front_in(wheel: Path) -> PurePosixPath:
    with zipfile.ZipFile(wheel) as archive:
        fronts = [name for name in archive.namelist() if name.endswith(f"/{FRONT_FILE}")]
    if len(fronts) != 1:
        raise StepError(
            f"The wheel must hold one {FRONT_FILE}, and holds {listing(fronts) or 'none'}. "
            "`wheelmill triton FOLDER` writes it into the package's folder."
        )
    return PurePosixPath(fronts[0])


def _unpack(wheel: Path, site: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            member.filename = installed_path(member.filename)
            archive.extract(member, site)


@public
def triton(folder: AnyPath) -> Written:
    """Write the one file by which a package launches its precompiled Triton kernels."""
    folder = Path(folder)
    if not (folder / "__init__.py").is_file():
        found = [*folder.glob("src/*/__init__.py"), *folder.glob("*/__init__.py")]
        such_as = found[0].parent if found else "src/my_package"
        raise InputError(
            "not-a-project",
            f"{folder} has no __init__.py. Name the package's folder, such as {such_as}.",
        )
    path = folder / FRONT_FILE
    if path.exists() and path.read_bytes() != _TEMPLATE.read_bytes():
        raise InputError(
            "would-overwrite",
            f"{path} is there, and differs. To have it written anew, delete it first.",
        )
    copy_file(_TEMPLATE, path)
    step = "Put its `@precompiled` on each kernel, and name a script that launches them:"
    return Written(path, f'{step}\n\n[tool.wheelmill.triton]\nscript = "precompile.py"')
