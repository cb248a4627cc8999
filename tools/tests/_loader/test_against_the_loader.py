"""Seeded, random sets of libraries. The gate's verdict on each is held to a real import."""

import random
from collections import Counter

import pytest

from helpers.compiling import run
from helpers.importing import HERE, LOAD, OPS, import_error, install
from helpers.verdicts import findings
from wheelmill._base.files import digest

NAMES = ("a", "b", "d")
FOLDERS = ("demo", "demo/lib", "demo.libs")
SEARCHED = ("$ORIGIN", "$ORIGIN/lib", "$ORIGIN/..", "$ORIGIN/../demo", "$ORIGIN/../demo.libs")
SYMPTOMS = ("cannot open shared object", "undefined symbol", "not found")


class Linker:
    """The linker alone makes a library in milliseconds. `liba.so` defines `of_a`, and so on."""

    def __init__(self, compiler, folder):
        self.toolchain, self.folder = compiler.toolchain, folder
        self.libc = self.link([self.object("void getpid() {}")], "libc.so.6", "GLIBC_2.2.5")

    def object(self, code):
        if not (output := self.folder / f"{digest(code)}.o").exists():
            (source := output.with_suffix(".c")).write_text(code)
            run(self.toolchain.cxx, "-xc", "-fPIC", "-fno-builtin", "-c", source, "-o", output)
        return output

    def defining(self, name):
        return self.object(f"void of_{name}() {{}}")

    def calling(self, function):
        return self.object(
            f"void {function}(); __attribute__((used)) static void f() {{ {function}(); }}"
        )

    def link(self, inputs, soname, version, *flags):
        if not (output := self.folder / f"{digest(inputs, soname, version, flags)}.so").exists():
            if version:
                (script := self.folder / version).write_text(f"{version} {{ global: *; }};")
                flags = (*flags, f"--version-script={script}")
            named = ["-soname", soname] if soname else []
            run(self.toolchain.tool("ld"), "-shared", *inputs, *named, *flags, "-o", output)
        return output


def random_library(choose, linker, name, versions):
    """It may differ from the one that others were linked with, and may use any later name."""

    def mostly(usual, *others):
        return usual if choose.random() < 0.85 else choose.choice(others)

    inputs = [linker.calling("getpid"), linker.libc]
    inputs += mostly(
        [linker.defining(name)],
        [],
        [linker.defining(name), linker.defining("d" * (name != "d") or "b")],
    )
    for other in NAMES[NAMES.index(name) + 1 :] if name in NAMES else NAMES:
        if choose.random() < 0.4:
            stub = linker.link([linker.defining(other)], f"lib{other}.so", versions[other])
            call = linker.calling(f"of_{other}")
            inputs += mostly([call, stub], [call], [stub])
    flags = []
    if folders := choose.sample(SEARCHED, choose.choice([0, 2, 4, 5])):
        flags = ["-rpath", ":".join(folders), f"--{choose.choice(['en', 'dis'])}able-new-dtags"]
    soname = mostly(f"lib{name}.so", None, f"lib{name}.so.1")
    return linker.link(inputs, soname, mostly(versions.get(name), None, "V_1", "V_2"), *flags)


def random_package(choose, linker):
    """Its files, and those of a folder for LD_LIBRARY_PATH."""
    versions = {name: choose.choice([None, "V_2"]) for name in NAMES}
    files = {
        f"{folder}/{choose.choice([f'lib{name}.so'] * 9 + [f'{name}1.so'])}": random_library(
            choose, linker, name, versions
        )
        for name in NAMES
        for folder in choose.sample(FOLDERS, choose.choice([0, 1, 1, 1, 1, 1, 2, 2]))
    }
    code = HERE
    for path in choose.sample(sorted(files), min(len(files), choose.randrange(3))):
        mode = choose.choice(["RTLD_GLOBAL", "RTLD_LOCAL"])
        load = f"ctypes.CDLL(os.path.join(HERE, '../{path}'), ctypes.{mode})\n"
        code += choose.choice([load, f"try:\n {load}except OSError:\n pass\n"])
    files |= {"demo/__init__.py": code + LOAD, OPS: random_library(choose, linker, "ops", versions)}
    shadows = choose.sample(NAMES, choose.randrange(3))
    return files, {f"lib{n}.so": random_library(choose, linker, n, versions) for n in shadows}


@pytest.fixture(scope="module")
def linker(compiler, tmp_path_factory):
    return Linker(compiler, tmp_path_factory.mktemp("linked"))


@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 500), marks=pytest.mark.integration)], ids=str
)
def test_the_gate_agrees_with_the_loader(wheel, linker, monkeypatch, seeds, is_installed):
    outcomes, wrong, not_known = Counter(), {}, 0
    for seed in seeds:
        files, shadows = random_package(random.Random(seed), linker)
        subject = path = wheel(files)
        env = {"LD_LIBRARY_PATH": str(path.parent / "site/shadows")} if is_installed else {}
        error = import_error(path, {f"shadows/{name}": so for name, so in shadows.items()}, env)
        with monkeypatch.context() as patch:
            if is_installed:
                subject = install(path, path.parent / "site")
                patch.setenv(*env.popitem())
            found = findings(subject)
        outcomes[next((symptom for symptom in SYMPTOMS if symptom in (error or "")), error)] += 1
        severities = {finding.severity for finding in found}
        not_known += "unknown" in severities and not error
        if ("error" in severities) != bool(error):
            wrong[seed] = path.parent, error, [(f.severity, f.message) for f in found]
    assert not wrong, "\n".join(f"seed {seed}: {told}" for seed, told in wrong.items())
    assert outcomes.keys() == {None, *SYMPTOMS}
    # A copy that the package may mean, since it has the name of one that it loads.
    assert not_known <= len(seeds) // 40
