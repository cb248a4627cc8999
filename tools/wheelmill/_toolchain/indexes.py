"""A Python index, as uv is told of it: the usual one, or one that torch alone comes from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from wheelmill._base.addresses import basic_login, split_login
from wheelmill._base.environment import inherited_env
from wheelmill._base.files import digest
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.platform import Platform
from wheelmill._targets.torch_address import PYTORCH_INDEX, fill_address
from wheelmill._toolchain import uv
from wheelmill._toolchain.needs import Need, NightlyHeadersNeed

_USUAL_INDEX_VARIABLES = "UV_(DEFAULT_INDEX|INDEX|(EXTRA_)?INDEX_URL|FIND_LINKS)|PIP_INDEX_URL"


@dataclass(frozen=True)
class Index:
    address: str | None = None  # without its login. None: the usual one, which uv is set up for
    login: tuple[str, str] | None = field(default=None, repr=False, compare=False)
    find_python: uv.FindPython | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of_torch(cls, version: str, cuda: Cuda | None, template: str | None) -> Self:
        """PyTorch's own for that build, unless `template` gives another."""
        address, login = split_login(fill_address(template or PYTORCH_INDEX, version, cuda))
        return cls(address, basic_login(login) if login else None)

    @classmethod
    def of_need(cls, need: Need, torch_mirror: str | None) -> Self:
        if isinstance(need, NightlyHeadersNeed):
            return cls.of_torch(need.version, need.cuda, torch_mirror or need.index)
        return cls()

    @property
    def options(self) -> list[str]:
        """uv's. As `--index` too, which outranks every index that the user has set up."""
        if not self.address:
            return []
        return ["--index", f"torch={self.address}", "--default-index", self.address]

    @property
    def env(self) -> dict[str, str]:
        """uv's, since its command line goes into logs."""
        names = ("UV_INDEX_TORCH_USERNAME", "UV_INDEX_TORCH_PASSWORD")
        strategy = {"UV_INDEX_STRATEGY": "first-index"} if self.address else {}
        return strategy | (dict(zip(names, self.login, strict=True)) if self.login else {})

    @property
    def key(self) -> str:
        """Empty for the usual index, unless a variable moves that."""
        moved = sorted(inherited_env(only=_USUAL_INDEX_VARIABLES).values())
        addresses = [self.address] if self.address else [split_login(text)[0] for text in moved]
        return digest(addresses)[:8] if addresses else ""

    def find(self, requirement: str, python: str, platform: Platform) -> list[dict[str, Any]]:
        """What uv would install for it, less dependencies. Raises `uv.NotOnIndexError`."""
        options = ["--no-deps", "--only-binary=:all:", *self._target(python, platform)]
        if not inherited_env(only="UV_OFFLINE"):
            options.append("--refresh-package=torch")  # or a new nightly may not be seen
        return uv.resolve([requirement], *options, *self.options, env=self.env)

    def install_alone(
        self, wanted: Sequence[str], python: str, platform: Platform, to: Path, log: Path | None
    ) -> None:
        options = ["--no-deps", "--only-binary=:all:", "--target", str(to)]
        options += self._target(python, platform)
        what = f"Installing {', '.join(wanted)} for Python {python} from {self}"
        command = ("pip", "install", *options, *self.options, *wanted)
        uv.run_uv(*command, what=what, log=log, env=self.env)

    def find_wheels(self, requirement: str, machine: str) -> list[uv.RemoteFile]:
        """To be fetched without uv, so an address on the index's own server gets its login."""
        wheels = uv.find_wheels(requirement, machine, *self.options, env=self.env)
        if not (self.address and self.login):
            return wheels
        scheme, server, *_ = urlsplit(self.address)
        login = ":".join(quote(part, safe="") for part in self.login)
        start = re.compile(f"^{scheme}://(?={re.escape(server)}/)")
        return [replace(w, url=start.sub(f"{scheme}://{login}@", w.url)) for w in wheels]

    def _target(self, python: str, platform: Platform) -> list[str]:
        return uv.target_options(python, platform, self.find_python)

    def __str__(self) -> str:
        return self.address or "the usual index"
