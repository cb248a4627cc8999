"""GitHub's REST API through gh, which holds the credentials."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any

from wheelmill._base.environment import inherited_env, redacted
from wheelmill._base.errors import StepError
from wheelmill._base.git import git_output
from wheelmill._base.http import UnreachableError
from wheelmill._base.process import capture

_EXIT_NO_LOGIN = 4
_LOG_IN = "Set GH_TOKEN to a token that may write to the repository, or run `gh auth login`."
_REMOTE = re.compile(r"(?:\w+://)?(?:[^/]*@)?([^/:]+)(?::\d+)?[:/]([\w-]+/[\w.-]+?)(?:\.git)?/?")


class NotFoundError(StepError):
    pass


def find_repository(root: Path) -> str | None:
    """OWNER/NAME: that of the workflow run, or else of the remote `origin`."""
    if slug := os.environ.get("GITHUB_REPOSITORY"):
        return slug
    match = _REMOTE.fullmatch(git_output(root, "remote", "get-url", "origin") or "")
    host = os.environ.get("GH_HOST") or "github.com"
    return match[2] if match and match[1].lower() == host.partition(":")[0] else None


def get(endpoint: str) -> Any:
    return json.loads(_api(endpoint))


def get_all(endpoint: str) -> list[Any]:
    lines = _api(f"{endpoint}?per_page=100", "--paginate", "--jq", ".[]").splitlines()
    return [json.loads(line) for line in lines]


def send(method: str, endpoint: str, fields: Mapping[str, object]) -> Any:
    body = json.dumps(fields).encode()
    return json.loads(_api(endpoint, "--method", method, "--input", "-", body=body))


def delete(endpoint: str) -> None:
    _api(endpoint, "--method", "DELETE")


def upload(url: str, path: Path) -> None:
    kind = "Content-Type: application/octet-stream"
    _api(url, "--method", "POST", "--header", kind, "--input", str(path.absolute()))


def download(endpoint: str, path: Path) -> None:
    with path.open("wb") as file:
        _api(endpoint, "--header", "Accept: application/octet-stream", output=file)


def _api(endpoint: str, *options: str, body: bytes = b"", output: IO[bytes] | int = PIPE) -> bytes:
    if not (gh := shutil.which("gh")):
        raise UnreachableError("GitHub's command line, gh, is not on PATH. Install it.")
    env = inherited_env(without="GH_DEBUG|DEBUG|GH_FORCE_TTY|CLICOLOR_FORCE")
    env |= {"GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1"}
    result = capture([gh, "api", *options, endpoint], env=env, given=body, stdout=output)
    if not result.returncode:
        return result.stdout or b""
    said = " ".join(redacted(result.stderr.decode(errors="replace")).removeprefix("gh:").split())
    status = re.search(r"\bHTTP (\d{3})\b", said)
    if result.returncode == _EXIT_NO_LOGIN:
        raise UnreachableError(f"gh is not logged in. {_LOG_IN}")
    if not status:
        raise UnreachableError(f"Cannot reach GitHub: {said}")
    message = f"GitHub refused {endpoint}: {said.rstrip('.')}."
    if status[1] in ("404", "422"):
        raise NotFoundError(message)
    raise StepError(f"{message} {_LOG_IN if status[1] in ('401', '403') else 'Run again.'}")
