"""Find the headers that a source misses, with no compile."""

import hashlib
import os
import re
import subprocess

from . import reads
from .arguments import Call
from .shared import MISSING, Config, is_first_to, project_path, report

_INCLUDE = re.compile(r"""(?m)^[ \t]*#[ \t]*include[ \t]*["<]?([^\s">]+)""")
_FOUND = "found-headers"


def is_worth_searching(call: Call, config: Config) -> bool:
    """Whether it reaches a line that includes what no search has found, nor been through.

    A search of torch's headers takes seconds, and most of a project's files have the same ones.
    """
    found = reads.text_of(f"{config['work']}/{_FOUND}")
    doubts = [
        os.fsencode(f"{call.tool} {os.path.realpath(path)} {header}")
        for path, unplaced in own_files(call, config).items()
        for header in unplaced
        if f"/{header}\n" not in found
    ]
    # Each is claimed, so that no other file is searched for it.
    claims = [is_first_to(f"tmp/{hashlib.sha256(each).hexdigest()}", config) for each in doubts]
    return is_first_to(f"searched-with-{call.tool}", config) or any(claims)


def own_files(call: Call, config: Config) -> dict[str, list[str]]:
    """The source and the project's headers that it may reach, with what each includes in vain."""
    folders = [folder for name in ("I", "isystem", "iquote") for folder in call.values(name)]
    waiting = call.sources[:1]
    files: dict[str, list[str]] = {path: [] for path in waiting}
    for path in waiting:
        for header in set(_INCLUDE.findall(reads.text_of(path))):
            places = (os.path.join(each, header) for each in (os.path.dirname(path), *folders))
            place = next(map(os.path.realpath, filter(os.path.isfile, places)), None)
            if not place:
                files[path].append(header)
            elif place not in files and _is_projects(place, config):
                files[place] = []
                waiting.append(place)
    return files


def _is_projects(path: str, config: Config) -> bool:
    return path.startswith(f"{config['work']}/")


def search(call: Call, step: str, env: dict[str, str], folder: str, config: Config) -> None:
    """`step` preprocesses the source. With -MG it goes on past what it cannot find."""
    command = f"{step} -M -MG -MF {folder}/rules -o /dev/null"
    subprocess.run(command, shell=True, env=env, capture_output=True)
    found = []
    for header in reads.in_make_rules(f"{folder}/rules"):
        if os.path.exists(header):
            found.append(f"/{header}\n")
        else:
            report(config, MISSING, f"{header}\t{project_path(call.sources[0], config)}")
    with open(f"{config['work']}/{_FOUND}", "ab", buffering=0) as file:
        file.write(os.fsencode("".join(found)))
