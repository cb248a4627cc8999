"""Bind a launch's arguments to a kernel's parameters, without the kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .guards import Default, MissError, describe, flatten


class Signature:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.names: list[str] = fields["names"]
        self.passed: list[str] = [name for name in self.names if name not in fields["constexprs"]]
        self._passed = frozenset(self.passed)
        self._all = frozenset(self.names)
        self._defaults = {**dict.fromkeys(fields["other_defaults"], Default), **fields["defaults"]}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Options such as num_warps are among the result."""
        given = dict(zip(self.names, args, strict=False))
        given.update(kwargs)
        named = {**self._defaults, **given} if self._defaults else given
        if len(given) != len(args) + len(kwargs) or not self._all <= named.keys():
            raise MissError("the arguments do not fit the kernel's parameters")
        return named

    def read(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """The arguments' traits and numbers, as `flatten` has them."""
        traits: list[Any] = [
            (name, value if type(value) is int else describe(value))
            for name, value in named.items()
            if name not in self._passed
        ]
        numbers: list[Any] = []
        flatten([named[name] for name in self.passed], traits, numbers)
        return tuple(traits), numbers
