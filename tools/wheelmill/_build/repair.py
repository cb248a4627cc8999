"""Make a compiled wheel manylinux with auditwheel, and prove that its device code is untouched."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from wheelmill._base.environment import inherited_env
from wheelmill._base.errors import StepError
from wheelmill._base.process import run
from wheelmill._build.archives import EPOCH
from wheelmill._build.engines.protocol import Compiled
from wheelmill._plan.variant import PureVariant, Variant
from wheelmill._targets.platform import Platform
from wheelmill._wheel.read import read_facts

# The driver must be the machine's own, and torch's libraries the ones that it has loaded.
_NEVER_COPIED = ("libcuda.so*", "libnvidia-*", "libtorch*", "libc10*", "libshm.so", "libcaffe2*")


def repair(compiled: Compiled, variant: Variant, output: Path, log: Path) -> Path:
    before = read_facts(compiled.wheel)
    # A wheel with nothing compiled has nothing to repair. The gate says what that means.
    if isinstance(variant, PureVariant) or not variant.platform.is_linux or not before.libraries:
        return compiled.wheel
    command: list[str | Path] = [sys.executable, "-m", "auditwheel", "repair", "-w", output]
    # auditwheel takes --plat only for the CPU that it runs on. The gate checks the tag either way.
    if variant.platform == Platform.host():
        command += ["--only-plat", "--plat", variant.platform.wheel_tag(variant.glibc)]
    command += ["--ldpaths", os.pathsep.join(map(str, compiled.library_folders))]
    command += [f"--exclude={name}" for name in (*_NEVER_COPIED, *_from_torch(compiled, variant))]
    # The final wheel is packed again, so compressing this one would be wasted.
    command += ["--zip-compression-level", "0", compiled.wheel]
    env = inherited_env(without=".*LD_LIBRARY_PATH.*")
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    run(command, what="Repair", log=log, env=env | {"SOURCE_DATE_EPOCH": str(EPOCH)})
    (repaired,) = output.glob("*.whl")
    check_device_code_kept(before.fatbin_hashes, read_facts(repaired).fatbin_hashes)
    return repaired


def check_device_code_kept(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    for path, hashes in before.items():
        if after.get(path) != hashes:
            raise StepError(
                f"Repair changed the device code in {path}, so its kernels may not load. "
                "Link that library's dependencies statically, so that it needs no patching."
            )


def _from_torch(compiled: Compiled, variant: Variant) -> list[str]:
    """With torch pinned, whatever that torch brings is certain to be there."""
    if not compiled.torch or not variant.pinned_torch:
        return []
    patterns = ("torch/lib/*.so*", "nvidia/*/lib/*.so*")
    return sorted({path.name for pattern in patterns for path in compiled.torch.glob(pattern)})
