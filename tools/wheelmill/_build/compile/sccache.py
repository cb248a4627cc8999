"""A private sccache server for the length of one compile."""

import contextlib
import json
import re
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._base.process import run, spawn
from wheelmill._payloads.compiler_shim.shared import ON_WINDOWS

PORT = "SCCACHE_SERVER_PORT"
_STARTUP_SECONDS = 30
_LOCAL_SETTINGS = ("SCCACHE_DIR", "SCCACHE_CACHE_SIZE")
# Each of these names a store that several machines can reach.
_SHARED_SETTING = re.compile(
    r"SCCACHE_(BUCKET|REDIS\w*|MEMCACHED\w*|GHA_\w+|(GCS|OSS|COS)_BUCKET|AZURE_\w+|WEBDAV_ENDPOINT)"
)
_USUAL_SIZE = "10G"


@dataclass(frozen=True)
class CacheCounts:
    hits: int
    misses: int

    @classmethod
    def from_stats(cls, text: str) -> "CacheCounts":
        stats = json.loads(text)["stats"]
        return cls(*(sum(stats[key]["counts"].values()) for key in ("cache_hits", "cache_misses")))


def is_shared(store: Mapping[str, str]) -> bool:
    return any(_SHARED_SETTING.fullmatch(name) and text for name, text in store.items())


def local_part(store: Mapping[str, str]) -> dict[str, str]:
    return {name: store[name] for name in _LOCAL_SETTINGS if name in store}


def with_room_for(store: Mapping[str, str], size: int) -> dict[str, str]:
    """A full store drops its oldest entries, which would be those that were just put in."""
    limit = re.fullmatch(r"(\d+)([KMGT]?)", store.get("SCCACHE_CACHE_SIZE", _USUAL_SIZE).upper())
    if not limit:
        return dict(store)
    size += int(limit[1]) << 10 * " KMGT".index(limit[2] or " ")
    return {**store, "SCCACHE_CACHE_SIZE": f"{size // 1024 + 1}K"}


@contextlib.contextmanager
def serve(
    program: Path, env: Mapping[str, str], store: Mapping[str, str], reporter: Reporter
) -> Iterator[Mapping[str, str]]:
    """Yields its clients' settings. `store` may hold credentials, so only the server sees it."""
    with contextlib.ExitStack() as stack:
        try:
            client_env = stack.enter_context(_started(program, {**env, **store}))
        except StepError as error:
            if (local := local_part(store)) == store:
                raise
            reporter.note(f"The shared compile cache is off, and the local one is used. {error}")
            client_env = stack.enter_context(_started(program, {**env, **local}))
        yield client_env
        # A graceful stop waits for the last results to reach the store.
        run([program, "--stop-server"], what="Stopping sccache", env=client_env)


@contextlib.contextmanager
def _started(program: Path, env: Mapping[str, str]) -> Iterator[Mapping[str, str]]:
    # A socket's path must be short, so it cannot live in the cache.
    top = None if ON_WINDOWS else "/tmp"
    with tempfile.TemporaryDirectory(prefix="sccache-", dir=top) as folder:
        output, (place, is_up) = Path(folder, "output"), _free_place(Path(folder))
        # A client that finds no server starts its own, which must not outlive the build for long.
        client_env = {**place, "SCCACHE_IDLE_TIMEOUT": "10"}
        client_env |= {name: env[name] for name in ("HOME", "SYSTEMROOT") if name in env}
        server_env = {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1"}
        server_env = {**env, **client_env, **server_env, "SCCACHE_IDLE_TIMEOUT": "0"}
        with (
            output.open("wb") as file,
            spawn([program], what="Starting sccache", env=server_env, stdout=file) as process,
        ):
            deadline = time.monotonic() + _STARTUP_SECONDS
            while not is_up():
                if process.poll() is not None or time.monotonic() > deadline:
                    said = output.read_text(errors="replace").strip().split("\n")[0]
                    raise StepError(f"sccache did not start: {said or 'its store did not answer'}")
                time.sleep(0.01)
            yield client_env


def _free_place(folder: Path) -> tuple[dict[str, str], Callable[[], bool]]:
    """Where a server is to listen, and how to tell that it does. Windows has only ports."""
    if not ON_WINDOWS:
        return {"SCCACHE_SERVER_UDS": str(folder / "socket")}, (folder / "socket").exists
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()

    def is_up() -> bool:
        with socket.socket() as client:
            return not client.connect_ex(address)

    return {PORT: str(address[1])}, is_up
