"""Run a package's Triton script for each GPU, and add the cubins and a launcher to its wheel."""

import base64
import json
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.utils import canonicalize_name

from wheelmill._base.calls import Written, public
from wheelmill._base.errors import InputError, StepError, listing, suggest
from wheelmill._base.files import PAYLOADS, AnyPath, code_digest, copy_file, digest, sha256_file
from wheelmill._build.compile.backend import Backend, importable_torch, work_folder
from wheelmill._build.compile.jobs import job_count
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.portion import Portion
from wheelmill._build.sources.sdist import lay_out
from wheelmill._plan.variant import CompiledVariant
from wheelmill._project.snapshot import Snapshot
from wheelmill._targets.gpus import (
    MODEL_OF,
    Arch,
    Target,
    describe_gpu,
    most_shared_memory,
    runs_on,
)
from wheelmill._targets.toolkits import gpus_named
from wheelmill._toolchain import needs
from wheelmill._toolchain.envs import Venv, locked_venv
from wheelmill._toolchain.lockfile import Pin
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._wheel.facts import installed_path
from wheelmill._wheel.pack import repack
from wheelmill._wheel.read import read_facts
from wheelmill._wheel.readers.images import read_cubin
from wheelmill._wheel.triton_manifest import (
    FRONT_FILE,
    KERNELS_FOLDER,
    MANIFEST_FILE,
    manifest_text,
)

Answer = Mapping[str, Any]  # of one run of the payload triton_compile
Configs = Mapping[str, Sequence[Mapping[str, object]]]
_PAYLOADS_NAME = "wheelmill_triton"
_TEMPLATE = PAYLOADS / "triton_front.py"


class Shipment:
    """GPUs are added oldest first, so that 8.6 finds the cubins of 8.0."""

    def __init__(self, script: str, configs: Configs) -> None:
        self._script, self._configs = script, configs
        self._version = ""
        self._kernels: dict[Arch, dict[str, Any]] = defaultdict(dict)  # as manifests have them
        self._files: dict[str, bytes] = {}
        self._shared_memory: dict[tuple[Arch, str], int] = {}  # by target and launch
        self._launched: set[str] = set()
        self._used_configs: set[tuple[str, int]] = set()
        self.notes: dict[str, None] = {}

    def served_on(self, gpu: Arch) -> list[str]:
        """The launches that need no compile of their own for it."""
        return [
            key
            for (arch, key), size in self._shared_memory.items()
            if runs_on(Target(arch), gpu) and size <= most_shared_memory(gpu)
        ]

    def add(self, gpu: Arch, answer: Answer) -> None:
        if refused := answer.get("refused"):
            raise self._refusal(refused, gpu, refused["reason"])
        self._version = answer["triton"]
        if unmarked := answer["unmarked"]:
            self.notes[
                f"Left to the JIT, since `precompiled` is not on it: {listing(unmarked)}."
            ] = None
        for call in answer["calls"]:
            self._add_call(call, gpu, answer)

    def _add_call(self, call: Mapping[str, Any], gpu: Arch, answer: Answer) -> None:
        name, failures = call["kernel"], []
        self._launched.add(name)
        for key, configs in call["launches"].items():
            self._used_configs.update((name, index) for index in configs)
            if compiled := answer["compiled"].get(key):
                if failure := compiled.get("failure"):
                    failures.append(failure)
                else:
                    self._keep(name, answer["kernels"][name], key, compiled)
        if len(failures) == len(call["launches"]):
            none_named = "it runs with none of the configs that [tool.wheelmill.triton] names"
            raise self._refusal(call, gpu, next(iter(failures), none_named))
        if failures:
            why = failures[0].splitlines()[0]
            self.notes[f"Left out some configurations of {name} for {gpu}, since {why}."] = None

    def _keep(self, name: str, kernel: Answer, key: str, compiled: Mapping[str, Any]) -> None:
        code = base64.b64decode(compiled["code"])
        if not (arch := read_cubin(code).arch):
            raise StepError(f"Triton made a cubin of {name} that wheelmill cannot read.")
        fields = {field: value for field, value in compiled.items() if field != "code"}
        fields["file"] = f"{name.partition(':')[2]}-{compiled['sha256'][:12]}.cubin"
        self._files[f"sm_{arch.code}/{fields['file']}"] = code
        self._shared_memory[arch, key] = compiled["shared"]
        cubins = self._kernels[arch].setdefault(name, {**kernel, "cubins": {}})["cubins"]
        # Launches that differ only in what Triton ignores have the same guards.
        cubins[digest(compiled["guards"])] = fields

    def _refusal(self, call: Mapping[str, Any], gpu: Arch, reason: str) -> StepError:
        return StepError(
            f"{call['kernel']}, as {call['place']} of {self._script} launches it, cannot be "
            f"precompiled for {describe_gpu(gpu)}, since {reason.rstrip('.')}.\nChange the launch, "
            "or take it out of the script, which leaves it to the JIT. The script can ask "
            "torch.cuda.get_device_capability() which GPU it runs for."
        )

    def files(self) -> Iterator[tuple[str, bytes]]:
        self._check_complete()
        yield from self._files.items()
        for arch, kernels in self._kernels.items():
            listed = {
                name: kernel | {"cubins": [cubin for _, cubin in sorted(kernel["cubins"].items())]}
                for name, kernel in sorted(kernels.items())
            }
            yield f"sm_{arch.code}/{MANIFEST_FILE}", manifest_text(self._version, listed).encode()

    def _check_complete(self) -> None:
        if not self._launched:
            raise StepError(
                f"{self._script} launched no kernel that is marked `precompiled`. "
                + " ".join([*self.notes, "Mark each kernel, and have the script call it."])
            )
        for name, configs in self._configs.items():
            if name not in self._launched:
                raise StepError(
                    f"[tool.wheelmill.triton] names configs of {name}, which {self._script} does "
                    f"not launch. {suggest(name, sorted(self._launched))}"
                )
            for index, config in enumerate(configs):
                if (name, index) not in self._used_configs:
                    raise StepError(
                        f"{name} has no configuration with {dict(config)}. Name only those that "
                        "its triton.autotune lists."
                    )


def with_triton_kernels(
    wheel: Path,
    variant: CompiledVariant,
    tree: Snapshot,
    toolbox: Toolbox,
    is_clean: bool,
    portion: Portion,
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
            backend.portion = portion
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
        self, variant: CompiledVariant, backend: Backend, venv: Venv, wheel: Path, tools: str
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
            backend.run_tool(command, what, env, self._site, show)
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
        message = f"{folder} has no __init__.py. Name the package's folder, such as {such_as}."
        raise InputError("not-a-project", message)
    path = folder / FRONT_FILE
    if path.exists() and path.read_bytes() != _TEMPLATE.read_bytes():
        message = f"{path} is there, and differs. To have it written anew, delete it first."
        raise InputError("would-overwrite", message)
    copy_file(_TEMPLATE, path)
    step = "Put its `@precompiled` on each kernel, and name a script that launches them:"
    return Written(path, f'{step}\n\n[tool.wheelmill.triton]\nscript = "precompile.py"')
