"""Stands between the shim, sccache or nvcc and the real gcc, for each step of one call.

It sees gcc's arguments as they finally are, and notes what the step read.
"""

import glob
import json
import os
import re
import subprocess
import sys
from typing import TypedDict

from . import reads
from .arguments import INPUT, Call, read_call
from .cpu import for_our_cpus
from .shared import Config, read_config

STEPS, ASSEMBLER_RULES = "WHEELMILL_STEPS", "WHEELMILL_ASSEMBLER_RULES"
READ = "read"  # the list that the steps leave in their folder
_SITE_PACKAGES = "/wheelmill/site-packages"


class Steps(TypedDict):
    folder: str
    sources: list[str]
    is_cached: bool


def folder_of(config: Config) -> str:
    """Where it is installed as gcc and g++, beside the scripts for nvcc and the assembler."""
    return f"{config['work']}/cuda/host"


def torch_link(config: Config) -> str:
    """It leads to torch's site-packages, by a path that is the same for every Python."""
    return f"{config['work']}/cuda/site-packages"


def _run(call: Call, steps: Steps, config: Config) -> int:
    rules = f"{steps['folder']}/{os.getpid()}"
    headers, assembler, linker = (f"{rules}.{tool}" for tool in ("cpp", "as", "ld"))
    env = {"SUNPRO_DEPENDENCIES": headers, ASSEMBLER_RULES: assembler}
    env["COMPILER_PATH"] = folder_of(config)
    # -MMD leaves out whatever -isystem leads to.
    call = call.having(o._replace(words=("-MD",)) if o.name == "MMD" else o for o in call.options)
    words = [*call.words(config), *_site_maps(call, config)]
    # The project's own request takes the place of ours.
    if call.has("MF"):
        headers = str(call.last("MF"))
    elif call.has("MD", "MMD"):
        headers = f"{os.path.splitext(call.output)[0]}.d"
    elif found := re.search(r"-Wp,-M?MD,([^\0,]+)", "\0".join(words)):
        headers = found[1]
    if found := re.search(r"--dependency-file[=,]([^\0,]+)", "\0".join(words)):
        linker = found[1]
    elif call.phase in ("link", "partial-link"):
        words.append(f"-Wl,--dependency-file={linker}")
    command = [config["tools"][call.tool], *words]
    status = subprocess.call(command, env=os.environ | env, close_fds=False)
    # The assembler also lists the name that the object records as its source's.
    sources = {os.path.basename(path) for path in (*call.values(INPUT), *steps["sources"])}
    listed = (name for path in glob.glob(f"{assembler}.*") for name in reads.in_make_rules(path))
    embedded = [name for name in listed if name not in sources and os.path.isfile(name)]
    names = (*reads.in_make_rules(headers), *embedded, *reads.in_linker_rules(linker))
    with open(f"{steps['folder']}/{READ}", "ab", buffering=0) as file:
        file.write(os.fsencode("".join(f"{os.path.join(os.getcwd(), name)}\n" for name in names)))
    if embedded and steps["is_cached"]:
        # sccache's key does not hold these files. It stores nothing of a step that fails.
        return 1
    return status


def _site_maps(call: Call, config: Config) -> list[str]:
    """These folders' names differ from one machine to the next."""
    if "source-names" in config["off"]:
        return []
    venv = re.escape(config["cache"]) + r"/envs/build-\w+/lib/python[\d.]+t?/site-packages"
    sites = set(re.findall(venv, " ".join(each.value for each in call.options)))
    sites |= {config["torch"], torch_link(config)} if config["torch"] else set()
    return [f"-ffile-prefix-map={site}={_SITE_PACKAGES}" for site in sorted(sites)]


def main() -> None:
    config, (tool, *words) = read_config(), sys.argv[1:]
    call = for_our_cpus(read_call(tool, words, config), config)
    if STEPS not in os.environ:
        os.execv(config["tools"][tool], [config["tools"][tool], *call.words(config)])
    status = _run(call, json.loads(os.environ[STEPS]), config)
    sys.exit(status if status >= 0 else 128 - status)
