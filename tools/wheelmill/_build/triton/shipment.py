"""Choose, from what the script launched for each GPU, the cubins that the wheel holds."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wheelmill._base.errors import StepError, listing, suggest
from wheelmill._base.files import digest
from wheelmill._targets.gpus import Arch, Target, describe_gpu, most_shared_memory, runs_on
from wheelmill._wheel.readers.images import read_cubin
from wheelmill._wheel.triton_manifest import MANIFEST_FILE, manifest_text

Answer = Mapping[str, Any]  # of one run of the payload triton_compile
Configs = Mapping[str, Sequence[Mapping[str, object]]]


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
