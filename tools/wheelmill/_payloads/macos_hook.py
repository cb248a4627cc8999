"""Runs as a script in cibuildwheel's environment for macOS, after the project's own before-build.

It gives the build the lock's requirements and the matrix's torch, in place of any others.
"""

import json
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path
from typing import Any


def pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments], check=True)


def use_torch(folder: str) -> None:
    """It lies behind this environment's own packages, so that it shadows no locked one."""
    if any(distributions(name="torch")):
        pip("uninstall", "--yes", "torch")
    line = f"import site; site.addsitedir({folder!a})\n"
    Path(sysconfig.get_path("purelib"), "wheelmill-torch.pth").write_text(line, encoding="ascii")


def asked_by_backend(request: Any) -> list[str]:
    """Such as cmake and ninja, where the machine has none."""
    # cibuildwheel has installed both. They are imported once the lock's versions are in place.
    from build import ProjectBuilder
    from packaging.requirements import Requirement

    asked = ProjectBuilder(request["project"]).get_requires_for_build("wheel", request["settings"])
    return sorted(text for text in asked if Requirement(text).name.lower() != "torch")


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_bytes())
    pip("install", "--require-hashes", "--no-deps", "--requirement", request["locked"])
    if request["torch"]:
        use_torch(request["torch"])
    if asked := asked_by_backend(request):
        pip("install", *asked)


if __name__ == "__main__":
    main()
