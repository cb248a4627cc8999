"""Build one wheel with no matrix, and read it back."""

import json
from types import SimpleNamespace

from helpers.projects import REPOSITORY, wheelmill
from wheelmill._project.matrix import load_matrix
from wheelmill._targets.spelling import format_targets
from wheelmill._wheel.read import read_facts

# The matrix's first test pair, so that this torch is installed once for both.
PAIR = load_matrix(REPOSITORY / "matrix.yaml").spec.tests[0]
WITH_TORCH = ("--torch", PAIR.torch)


def build(folder, *flags, source=".", gpus="9.0", python=PAIR.python, expect=0, **env):
    axes = ("--cuda", "12.8", "--gpus", gpus, "--python", python, "--json")
    result = wheelmill(folder, "build", source, *axes, *flags, expect=expect, **env)
    (wheel,) = json.loads(result.stdout).get("wheels", [{"path": None}])
    facts = wheel["path"] and read_facts(folder / wheel["path"])
    return SimpleNamespace(said=result.stderr, facts=facts, **wheel)


def code_by_source(facts):
    fatbins = (fatbin for library in facts.libraries for fatbin in library.fatbins)
    return {f.source: format_targets(f.targets) for f in fatbins if f.kernels}


def requirements(facts):
    return list(map(str, facts.distribution.requirements.all))


def append(path, text):
    with path.open("a") as file:
        file.write(text)
