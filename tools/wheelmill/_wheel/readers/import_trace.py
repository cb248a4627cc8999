"""Follow what importing a package does, in order, without running it.

A value is reduced to the strings that may have gone into it. That is enough to tell which library
`CDLL(os.path.join(folder, name))` loads, however the path was put together.
"""

import ast
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from wheelmill._wheel.facts import (
    ANYTHING,
    LOAD_FLAGS,
    Certainty,
    Step,
    installed_path,
    is_for_import,
    parents_of,
)
from wheelmill._wheel.readers import python_shapes as shapes
from wheelmill._wheel.readers.members import printable
from wheelmill._wheel.readers.python_shapes import decided

_Body = list[ast.stmt] | None  # None: it could not be parsed
_MOST_WORDS = 100
_DEEPEST_CALL = 6
_MOST_CALLS = 30  # of one function, with other strings each time


@dataclass(frozen=True)
class _Value:
    words: frozenset[str] = frozenset()
    function: "tuple[ast.FunctionDef, _Frame] | None" = None
    module: str | None = None

    def __or__(self, other: "_Value") -> "_Value":
        if other is _NOTHING:
            return self
        words = self.words | other.words
        if len(words) > _MOST_WORDS:
            words = frozenset([ANYTHING])
        return _Value(words, other.function or self.function, other.module or self.module)


_NOTHING, _UNKNOWN = _Value(), _Value(frozenset([ANYTHING]))


@dataclass(frozen=True)
class _Frame:
    path: str
    names: dict[str, _Value]
    outer: Mapping[str, _Value] = field(default_factory=dict)
    certainty: Certainty = Certainty.ALWAYS
    depth: int = 0
    is_in_loop: bool = False

    def at_most(self, certainty: Certainty) -> "_Frame":
        return replace(self, certainty=certainty) if certainty < self.certainty else self

    def look_up(self, name: str) -> _Value:
        return self.names.get(name) or self.outer.get(name, _NOTHING)

    def bind(self, name: str, value: _Value) -> None:
        self.names[name] = self.names.get(name, _NOTHING) | value


def trace_imports(
    paths: Mapping[str, str], body_of: Callable[[str], _Body], library_format: str | None
) -> dict[str, tuple[Step, ...]]:
    """`paths` has each importable module, by its dotted name."""
    body_of = cache(body_of)
    traces = {}
    for name, path in sorted(paths.items()):
        is_outermost = not any(parent in paths for parent in parents_of(name))
        # Under a namespace package, only a real package counts.
        is_entry = "." not in name or path.endswith("/__init__.py")
        if is_outermost and is_entry and is_for_import(path):
            tracer = _Tracer(paths, body_of, library_format)
            tracer.import_module(name, _Frame(path, {}), line=1)
            traces[name] = tuple(tracer.steps)
    return traces


class _Tracer:
    def __init__(
        self, paths: Mapping[str, str], body_of: Callable[[str], _Body], library_format: str | None
    ) -> None:
        self._paths, self._body_of, self._library_format = paths, body_of, library_format
        self._imported: dict[str, Certainty] = {}
        self._names: dict[str, dict[str, _Value]] = {}
        self._results: dict[object, _Value] = {}
        self._calls = Counter[ast.FunctionDef]()
        self.steps: list[Step] = []

    def import_module(self, module: str, frame: _Frame, line: int) -> None:
        for name in (*parents_of(module), module):
            # A module runs once, but a later import may be the one that cannot be avoided.
            if self._imported.get(name, -1) >= frame.certainty:
                continue
            self._imported[name] = frame.certainty
            self._record("import", [name], frame, line)
            if (path := self._paths.get(name, "")).endswith(".py"):
                names = self._names.setdefault(name, {})
                self._run_module(_Frame(path, names, certainty=frame.certainty))

    def _run_module(self, frame: _Frame) -> None:
        with suppress(RecursionError):
            if (body := self._body_of(frame.path)) is not None:
                self._run(body, frame)
                return
        # It may have done anything.
        self._record("load", [ANYTHING], frame.at_most(Certainty.GUARDED), line=1)

    def _record(
        self, kind: Literal["import", "load", "run"], words: Iterable[str], frame: _Frame, line: int
    ) -> None:
        shown = frozenset(map(printable, words))
        self.steps.append(Step(kind, shown, frame.certainty, frame.path, line))

    def _run(self, body: Iterable[ast.stmt], frame: _Frame) -> None:
        for node in decided(body, self._library_format):
            self._statement(node, frame)
            if shapes.may_leave(node):
                frame = frame.at_most(Certainty.MAYBE)

    def _statement(self, node: ast.stmt, frame: _Frame) -> None:
        maybe = frame.at_most(Certainty.MAYBE)
        match node:
            case ast.Import():
                for alias in node.names:
                    self.import_module(alias.name, frame, node.lineno)
                    bound = alias.name if alias.asname else alias.name.partition(".")[0]
                    frame.bind(alias.asname or bound, _Value(module=bound))
            case ast.ImportFrom():
                self._import_from(node, frame)
            case ast.FunctionDef():
                frame.bind(node.name, _Value(function=(node, frame)))
            case ast.ClassDef():
                for method in (part for part in node.body if isinstance(part, ast.FunctionDef)):
                    name = node.name if method.name == "__init__" else f".{method.name}"
                    frame.bind(name, _Value(function=(method, frame)))
            case ast.If():
                self._evaluate(node.test, frame)
                self._run(node.body, maybe)
                self._run(node.orelse, maybe)
            case ast.Try() | ast.TryStar():
                is_caught = any(map(shapes.catches_a_failed_load, node.handlers))
                self._run(node.body, frame.at_most(Certainty.GUARDED) if is_caught else frame)
                for handler in node.handlers:
                    self._run(handler.body, frame.at_most(Certainty.GUARDED))
                self._run(node.orelse, maybe)
                self._run(node.finalbody, frame)
            case ast.With():
                for item in node.items:
                    value = self._evaluate(item.context_expr, frame)
                    self._assign(filter(None, [item.optional_vars]), value, frame)
                    frame = frame.at_most(shapes.certainty_within(item.context_expr))
                self._run(node.body, frame)
            case ast.For():
                self._assign([node.target], self._evaluate(node.iter, frame), frame)
                self._run([*node.body, *node.orelse], replace(maybe, is_in_loop=True))
            case ast.While():
                self._run(node.body, replace(maybe, is_in_loop=True))
            case ast.Match():
                self._run((part for case in node.cases for part in case.body), maybe)
            case ast.Assign():
                self._assign(node.targets, self._evaluate(node.value, frame), frame)
            case ast.AnnAssign() | ast.AugAssign() if node.value:
                self._assign([node.target], self._evaluate(node.value, frame), frame)
            case ast.Return() if node.value:
                frame.bind("return", self._evaluate(node.value, frame))
            case ast.Expr(value=value) | ast.Assert(test=value):
                self._evaluate(value, frame)

    def _import_from(self, node: ast.ImportFrom, frame: _Frame) -> None:
        if not (module := _absolute(node.module, node.level, frame.path)):
            return
        self.import_module(module, frame, node.lineno)
        for alias in node.names:
            if alias.name == "*":
                frame.names.update(self._names.get(module, {}))
                continue
            value, member = self._names.get(module, {}).get(alias.name), f"{module}.{alias.name}"
            if member in self._paths and (value is None or value.module == member):
                self.import_module(member, frame, node.lineno)
            frame.bind(alias.asname or alias.name, value or _Value(module=member))

    def _assign(self, targets: Iterable[ast.expr], value: _Value, frame: _Frame) -> None:
        for target in targets:
            for name in shapes.assigned_names(target):
                frame.bind(name, value)

    def _evaluate(self, node: ast.AST, frame: _Frame) -> _Value:
        match node:
            case ast.Constant(value=str(text)):
                return _Value(frozenset([text])) if shapes.may_be_path(text) else _NOTHING
            case ast.Constant() | ast.Lambda():
                return _NOTHING
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in LOAD_FLAGS:
                return _Value(frozenset([name]))
            case ast.Name():
                return frame.look_up(node.id)
            case ast.Attribute():
                return self._attribute(node, frame)
            case ast.Call():
                return self._call(node, frame)
            case ast.IfExp() | ast.BoolOp():
                frame = frame.at_most(Certainty.MAYBE)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                frame = replace(frame.at_most(Certainty.MAYBE), is_in_loop=True)
                for loop in node.generators:
                    self._assign([loop.target], self._evaluate(loop.iter, frame), frame)
        return self._union(ast.iter_child_nodes(node), frame)

    def _union(self, nodes: Iterable[ast.AST], frame: _Frame) -> _Value:
        words: set[str] = set()
        for node in nodes:
            words |= self._evaluate(node, frame).words
        if len(words) > _MOST_WORDS:
            return _UNKNOWN
        return _Value(frozenset(words)) if words else _NOTHING

    def _attribute(self, node: ast.Attribute, frame: _Frame) -> _Value:
        owner = self._evaluate(node.value, frame)
        if owner.module:
            member = self._names.get(owner.module, {}).get(node.attr)
            return member or _Value(module=f"{owner.module}.{node.attr}")
        # Objects are not followed, so an attribute is known by its name alone.
        return _Value(owner.words) | frame.look_up(f".{node.attr}")

    def _call(self, node: ast.Call, frame: _Frame) -> _Value:
        callee, name = self._evaluate(node.func, frame), shapes.called_name(node)
        given = self._union([*node.args, *(keyword.value for keyword in node.keywords)], frame)
        if callee.function:
            return given | self._enter(*callee.function, given, frame)
        name = (callee.module or name).rpartition(".")[2]
        is_compiled = any(word.endswith((".so", ".pyd")) for word in given.words)
        if shapes.is_loader(name) or (name in shapes.IMPORTS_A_FILE and is_compiled):
            if shapes.names_a_file(node) and (frame.is_in_loop or given.words <= LOAD_FLAGS):
                given |= _UNKNOWN
            self._record("load", given.words, frame, node.lineno)
            return _NOTHING
        if shapes.is_runner(callee.module) and node.args:
            program = self._evaluate(shapes.program_of(node), frame)
            self._record("run", program.words, frame, node.lineno)
        elif name in ("import_module", "__import__") and node.args:
            self._import_by_name(node, frame)
        elif name in shapes.READS_THE_DISK:
            given |= _UNKNOWN
        elif name in shapes.ADDS_TO_LIST and isinstance(node.func, ast.Attribute):
            self._assign([node.func.value], given, frame)
        return _Value(callee.words) | given

    def _import_by_name(self, node: ast.Call, frame: _Frame) -> None:
        words = self._evaluate(node.args[0], frame).words
        if len(words) > 1:
            frame = frame.at_most(Certainty.MAYBE)
        for word in sorted(words):
            level = len(word) - len(word.lstrip("."))
            module = _absolute(word.lstrip("."), level, frame.path)
            if module in self._paths:
                self.import_module(module, frame, node.lineno)
            elif module.isidentifier():
                # It may be only a piece of the name, so it can excuse and never accuse.
                self.import_module(module, frame.at_most(Certainty.GUARDED), node.lineno)

    def _enter(
        self, function: ast.FunctionDef, home: _Frame, given: _Value, caller: _Frame
    ) -> _Value:
        key = (function, given.words, caller.certainty, caller.is_in_loop)
        has_room = caller.depth < _DEEPEST_CALL and self._calls[function] < _MOST_CALLS
        if key not in self._results and has_room:
            self._calls[function] += 1
            self._results[key] = _NOTHING
            outer = home.names if not home.outer else {**home.outer, **home.names}
            frame = replace(caller, path=home.path, names={}, outer=outer, depth=caller.depth + 1)
            frame = frame.at_most(home.certainty)
            if not shapes.runs_when_called(function):
                frame = frame.at_most(Certainty.MAYBE)
            given |= self._union(function.args.defaults, frame)
            for parameter in shapes.parameters(function):
                frame.bind(parameter, given)
            self._run(function.body, frame)
            self._results[key] = frame.names.get("return", _NOTHING)
        return self._results.get(key, _NOTHING)


def _absolute(module: str | None, level: int, path: str) -> str:
    package = installed_path(path).split("/")[:-1]
    if level > len(package):
        return ""
    parts = package[: len(package) - level + 1] if level else []
    return ".".join([*parts, module] if module else parts)
