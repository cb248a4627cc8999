"""GitHub's REST API through gh, which holds the credentials."""

import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from email import message_from_bytes
from email.message import Message
from pathlib import Path
from typing import Any

from wheelmill._base import http
from wheelmill._base.calls import Reporter
from wheelmill._base.environment import inherited_env, redacted
from wheelmill._base.errors import StepError
from wheelmill._base.git import git_output
from wheelmill._base.http import UnreachableError
from wheelmill._base.process import capture
from wheelmill._base.units import format_duration

_EXIT_NO_LOGIN = 4
# GitHub answers 403 for a rate limit too, and then asks for a pause of a minute at least.
_RATE_LIMIT = re.compile(r"rate limit|\bHTTP 429\b", re.IGNORECASE)
_SHORTEST_PAUSE, _RATE_LIMIT_PATIENCE, _CLOCK_SKEW = 60, 1200, 5  # seconds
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


@dataclass(frozen=True)
class _Reply:
    headers: Message
    body: bytes
    complaint: str | None  # gh's, after a failure


@dataclass(frozen=True)
class Api:
    reporter: Reporter

    def get(self, endpoint: str) -> Any:
        return json.loads(self._call(endpoint).body)

    def get_all(self, endpoint: str) -> list[Any]:
        items = []
        for page in itertools.count(1):
            reply = self._call(f"{endpoint}?per_page=100&page={page}")
            items += json.loads(reply.body)
            if 'rel="next"' not in reply.headers.get("Link", ""):
                break
        return items

    def send(self, method: str, endpoint: str, fields: Mapping[str, object]) -> Any:
        body = json.dumps(fields).encode()
        return json.loads(self._call(endpoint, "--method", method, "--input", "-", body=body).body)

    def delete(self, endpoint: str) -> None:
        self._call(endpoint, "--method", "DELETE")

    def upload(self, url: str, path: Path) -> None:
        kind = "Content-Type: application/octet-stream"
        self._call(url, "--method", "POST", "--header", kind, "--input", str(path.absolute()))

    def download(self, endpoint: str, path: Path) -> None:
        self._call(endpoint, "--header", "Accept: application/octet-stream", output=path)

    def _call(
        self, endpoint: str, *options: str, body: bytes = b"", output: Path | None = None
    ) -> _Reply:
        waited = 0
        while (reply := _ask(endpoint, options, body, output)).complaint is not None:
            if not _RATE_LIMIT.search(reply.complaint):
                raise _refusal(endpoint, reply.complaint)
            pause = _pause_asked_for(reply.headers) or _SHORTEST_PAUSE + waited
            if waited + pause > _RATE_LIMIT_PATIENCE:
                raise StepError(
                    "GitHub's rate limit is used up; nothing is wrong with the token. Run the same "
                    f"command again in {format_duration(pause)}, and it goes on from here."
                )
            self.reporter.note(f"GitHub's rate limit is reached. Waiting {format_duration(pause)}.")
            http.pause(pause)
            waited += pause
        return reply


def _ask(endpoint: str, options: Sequence[str], body: bytes, output: Path | None) -> _Reply:
    if not (gh := shutil.which("gh")):
        raise UnreachableError("GitHub's command line, gh, is not on PATH. Install it.")
    env = inherited_env(without="GH_DEBUG|DEBUG|GH_FORCE_TTY|CLICOLOR_FORCE")
    env |= {"GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1"}
    if output:
        with output.open("wb") as file:
            result = capture([gh, "api", *options, endpoint], env=env, stdout=file)
    else:
        result = capture([gh, "api", "--include", *options, endpoint], env=env, given=body)
    if result.returncode == _EXIT_NO_LOGIN:
        raise UnreachableError(f"gh is not logged in. {_LOG_IN}")
    head, _, content = (result.stdout or b"").partition(b"\r\n\r\n")
    headers = message_from_bytes(head.partition(b"\n")[2])
    said = " ".join(redacted(result.stderr.decode(errors="replace")).removeprefix("gh:").split())
    return _Reply(headers, content, said if result.returncode else None)


def _pause_asked_for(headers: Message) -> int | None:
    if (seconds := headers.get("Retry-After", "")).isdigit():
        return int(seconds)
    reset = headers.get("X-RateLimit-Reset", "")
    if headers.get("X-RateLimit-Remaining") == "0" and reset.isdigit():
        return max(int(reset) - int(time.time()), 0) + _CLOCK_SKEW
    return None


def _refusal(endpoint: str, said: str) -> StepError:
    if not (status := re.search(r"\bHTTP (\d{3})\b", said)):
        return UnreachableError(f"Cannot reach GitHub: {said}")
    message = f"GitHub refused {endpoint}: {said.rstrip('.')}."
    if status[1] in ("404", "422"):
        return NotFoundError(message)
    return StepError(f"{message} {_LOG_IN if status[1] in ('401', '403') else 'Run again.'}")
