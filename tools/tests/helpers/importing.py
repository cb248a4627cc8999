"""Small packages that load a library, and what the real loader makes of them."""

import subprocess
import sys
import zipfile

from helpers.verdicts import findings

OPS = "demo/_ops.so"
HERE = "import ctypes, os\nHERE = os.path.dirname(__file__)\n"
LOAD = "ctypes.CDLL(os.path.join(HERE, '_ops.so'))\n"


def loading(library, more=(), *, before=""):
    """The files of a package that loads the library as it is imported."""
    return {"demo/__init__.py": HERE + before + LOAD, OPS: library, **dict(more)}


def defining(compiler, soname, *functions, **options):
    code = "".join(f'extern "C" void {name}() {{}}' for name in functions)
    flags = (f"-Wl,-soname,{soname}", *options.pop("flags", ()))
    return compiler.library(code=code, flags=flags, **options)


def install(path, site):
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            archive.extract(entry, site)
            (site / entry.filename).chmod(0o755 if entry.external_attr >> 16 & 0o111 else 0o644)
    return next(site.glob("demo-*.dist-info"))


def import_error(path, beside=(), env=()):
    """The last line that a real import prints, or None if it works."""
    site = path.parent / "site"
    install(path, site)
    for name, source in dict(beside).items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_bytes(source.read_bytes() if hasattr(source, "name") else source)
    command = [sys.executable, "-S", "-c", "import demo"]
    done = subprocess.run(command, cwd=site, env=dict(env), capture_output=True, text=True)
    return done.stderr.splitlines()[-1] if done.returncode else None


def assert_imports(path, beside=()):
    assert import_error(path, beside) is None
    assert findings(path) == ()


def assert_fails(path, symptom, beside=()):
    """The real import fails with that symptom, and the gate's one finding foretells it."""
    assert symptom in (import_error(path, beside) or "it imports")
    (finding,) = findings(path)
    assert (finding.check, finding.severity) == ("loading", "error")
    assert symptom in finding.message
    return finding
