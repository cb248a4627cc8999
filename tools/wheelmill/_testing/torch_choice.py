"""The torch that a wheel is tested beside: one of its own CUDA, which its dependencies allow."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from packaging.version import Version

from wheelmill._base.errors import InputError, StepError
from wheelmill._plan.pairs import Pair
from wheelmill._project.schema import Spec
from wheelmill._targets.platform import Platform
from wheelmill._toolchain import uv
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_index import (
    TorchBuild,
    TorchWish,
    build_on,
    choose_torch,
    indexes_for,
)
from wheelmill._wheel.evidence import DistFile
from wheelmill._wheel.requirements import names_torch


class NoTorchError(StepError):
    """None can be had for this trial, which says nothing against the wheel."""


@dataclass(frozen=True)
class TorchChoice:
    wheel: DistFile
    pair: Pair
    platform: Platform
    spec: Spec | None
    toolbox: Toolbox

    def build(self) -> TorchBuild | None:
        record, version = self.wheel.record, self.pair.torch
        if version and record.pinned_torches:
            return choose_torch(self._wish(version), self.toolbox)  # as it was compiled
        if version and self.spec and any(entry.torch == version for entry in self.spec.tests):
            return self._named(version)
        if version and (build := self._if_it_fits(version)):
            return build
        return self._newest() if record.cuda or record.label.is_for_cpu or version else None

    def _wish(self, version: str) -> TorchWish:
        index = self.spec.torch.index if self.spec else None
        cuda, is_for_cpu = self.wheel.record.cuda, self.wheel.record.label.is_for_cpu
        place = (self.pair.python, self.platform)
        return TorchWish(version, *place, cuda, bool(cuda), index, is_for_cpu)

    def _named(self, version: str) -> TorchBuild:
        """A wheel on the stable ABI serves every CUDA build of torch, so the matrix may try any."""
        record, wish = self.wheel.record, self._wish(version)
        if not record.cuda or ("torch" in record.toolchain and not record.label.torch):
            # Its users have a CUDA build. An emulator runs no kernel, so there any will do.
            needs_cuda = bool(record.cuda) and Platform.host().runs_wheels_for(self.platform)
            wish = replace(wish, is_pinned=False, needs_cuda=needs_cuda)
            if not needs_cuda:
                return choose_torch(wish, self.toolbox)
        try:
            return choose_torch(wish, self.toolbox)
        except InputError:
            raise NoTorchError(f"no index has torch {version} for {self._place}") from None
        except StepError as error:
            cause = str(error).partition(". ")[0]
            raise NoTorchError(f"found no torch {version} for {self._place} ({cause})") from None

    def _if_it_fits(self, version: str) -> TorchBuild | None:
        """The torch that it was built with, or the matrix's, is in the cache already."""
        allowed = self.wheel.distribution.requirements.torch
        if allowed and not any(Version(version) in each.versions for each in allowed):
            return None
        try:
            build = choose_torch(self._wish(version), self.toolbox)
        except (InputError, StepError):
            return None
        if build.index.address or self._resolved([*self._required, build.requirement]):
            return build
        return None

    def _newest(self) -> TorchBuild | None:
        """None for a wheel that brings no torch."""
        newest = next(self._versions(), None)
        if not newest:
            return None
        if self.wheel.record.label.is_for_cpu:
            return choose_torch(self._wish(newest), self.toolbox)
        for index in indexes_for(self._wish(newest), self.toolbox.settings.torch_index):
            for version in self._versions():
                wish = self._wish(version)
                with suppress(uv.NotOnIndexError):
                    build = build_on(index, wish, self.toolbox)
                    if wish.is_met_by(build):
                        return build
                    if not (build.cuda and wish.cuda and build.cuda.major > wish.cuda.major):
                        break  # no older torch has a newer CUDA
        raise NoTorchError(f"no index has a torch that the wheel allows for {self._place}")

    def _versions(self) -> Iterator[str]:
        """Of torch, that the wheel can be installed with. The newest comes first."""
        requirements = self.wheel.distribution.requirements
        compiled_with = ["torch"] if "torch" in self.wheel.record.toolchain else []
        wanted = [*self._required, *compiled_with]
        packages = self._resolved(wanted) if wanted else {}
        if packages is None:
            # Some dependency has no wheel, or they conflict. The install will say which.
            wanted = [str(each) for each in requirements.required if names_torch(each)]
            wanted += compiled_with
            packages = self._resolved(wanted) if wanted else {}
        while packages and "torch" in packages:
            version = Version(packages["torch"]).public
            yield version
            packages = self._resolved([*wanted, f"torch<{version}"])

    def _resolved(self, wanted: list[str]) -> dict[str, str] | None:
        target = uv.target_options(self.pair.python, self.platform, self.toolbox.python)
        ask = partial(uv.resolve, wanted, "--only-binary=:all:", *target)
        try:
            packages = ask()
        except uv.NotOnIndexError:
            return None
        except StepError as error:
            try:
                packages = ask("--offline")
            except StepError:
                raise error from None
        return {package["name"]: package.get("version", "0") for package in packages}

    @property
    def _required(self) -> list[str]:
        """An installer passes over those of extras, by their markers."""
        return list(map(str, self.wheel.distribution.requirements.all))

    @property
    def _place(self) -> str:
        cuda = self.wheel.record.cuda
        place = f"Python {self.pair.python} on {self.platform}"
        return f"CUDA {cuda.major} and {place}" if cuda else place
