"""Follow what importing a package does, in order, without running it.

A value is reduced to the strings that may have gone into it. That is enough to tell which library
`CDLL(os.path.join(folder, name))` loads, however the path was put together.
"""

import ast
from collections import ChainMap, Counter
from collections.abc import Callable, Container, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

from wheelmill._wheel.facts import (
    ANYTHING,
    HERE,
    LOAD_FLAGS,
    ON_PATH,
    OWN_SEARCH,
    Certainty,
    Step,
    StepKind,
    installed_path,
    is_for_import,
    parents_of,
)
from wheelmill._wheel.readers import python_shapes as shapes
from wheelmill._wheel.readers.members import printable
from wheelmill._wheel.readers.python_shapes import decided

_Body = list[ast.stmt] | None  # None: it could not be parsed
_MOST_WORDS = 100
_DEEPEST_CALL = 12
_MOST_CALLS = 30  # of one function, with other strings each time
# Among a module's names, if it may have others, or others that start with no underscore.
_ANY_NAME, _ANY_PUBLIC_NAME = "*", "public *"


@dataclass(eq=False)
class _Guard:
    """A block whose failure is caught. It is needed after all, if the code raises for it later."""

    body: list[ast.stmt]
    frame: "_Frame"
    need: Certainty = Certainty.GUARDED


@dataclass(frozen=True)
class _Value:
    words: frozenset[str] = frozenset()
    function: "tuple[ast.FunctionDef, _Frame] | None" = None
    module: str | None = None
    guards: frozenset[_Guard] = frozenset()  # whose failure it tells of
    is_true: bool = True  # even when they fail
    is_bound: bool = True  # likewise

    def __or__(self, other: "_Value") -> "_Value":
        words = self.words | other.words
        return _Value(
            words if len(words) <= _MOST_WORDS else frozenset([ANYTHING]),
            other.function or self.function,
            other.module or self.module,
            self.guards | other.guards,
            self.is_true or other.is_true,
        )


_NOTHING, _UNKNOWN, _FALSE = _Value(), _Value(frozenset([ANYTHING])), _Value(is_true=False)
_OWN_SEARCH = _Value(frozenset([OWN_SEARCH]))


@dataclass(frozen=True)
class _Frame:
    path: str
    names: dict[str, _Value]
    outer: ChainMap[str, _Value] = field(default_factory=ChainMap)
    certainty: Certainty = Certainty.ALWAYS
    depth: int = 0
    within: _Guard | None = None  # the block that is running, or whose handler is
    failed: frozenset[_Guard] = frozenset()  # those whose failure may have led here
    escaping: frozenset[StepKind] = frozenset()  # whose failure no handler around it is for
    shared: set[str] = field(default_factory=set)  # the names that it declares global

    def at_most(self, certainty: Certainty) -> "_Frame":
        if certainty == Certainty.GUARDED:
            return replace(self, certainty=certainty, escaping=frozenset())
        return replace(self, certainty=certainty) if certainty < self.certainty else self

    def after(self, failed: Set[_Guard]) -> "_Frame":
        return replace(self, failed=self.failed | failed) if failed else self

    def look_up(self, name: str) -> _Value:
        return self.names.get(name) or self.outer.get(name, _NOTHING)

    def bind(self, name: str, value: _Value) -> None:
        is_outer = name in self.shared or (name.startswith(".") and self.outer)
        names = self.outer.maps[0] if is_outer else self.names
        was_bound, old = name in names and names[name].is_bound, names.get(name, _FALSE)
        names[name] = old | value
        if self.within:
            is_true = value.is_true if self.within in self.failed else old.is_true
            guards = names[name].guards | {self.within}
            names[name] = replace(
                names[name],
                guards=guards,
                is_true=is_true,
                is_bound=was_bound or self.within in self.failed,
            )


def trace_imports(
    paths: Mapping[str, str],
    also: Container[str],
    body_of: Callable[[str], _Body],
    library_format: str | None,
) -> dict[str, tuple[Step, ...]]:
    """`paths` has each importable module, by its dotted name. The outermost are followed."""
    body_of = cache(body_of)
    traces = {}
    for name, path in sorted(paths.items()):
        is_outermost = not any(parent in paths for parent in parents_of(name))
        # Under a namespace package, only a real package counts.
        is_entry = "." not in name or path.endswith("/__init__.py")
        if name in also or (is_outermost and is_entry and is_for_import(path)):
            tracer = _Tracer(paths, body_of, library_format)
            tracer.import_module(name, _Frame(path, {}), line=1)
            traces[name] = (*tracer.steps, *tracer.imports_of_absent_names())
    return traces


class _Tracer:
    def __init__(
        self, paths: Mapping[str, str], body_of: Callable[[str], _Body], library_format: str | None
    ) -> None:
        self._paths, self._body_of, self._library_format = paths, body_of, library_format
        self._namespaces = {parent for name in paths for parent in parents_of(name)} - paths.keys()
        self._imported: dict[str, tuple[Certainty, int]] = {}
        self._names: dict[str, dict[str, _Value]] = {}
        self._results: dict[object, _Value] = {}
        self._calls = Counter[ast.FunctionDef]()
        self._unbound: list[Step] = []
        self.steps: list[Step] = []

    def import_module(self, module: str, frame: _Frame, line: int) -> None:
        for name in (*parents_of(module), module):
            # A module runs once, but a later import may be the one that cannot be avoided.
            if self._imported.get(name, ()) >= (level := (frame.certainty, len(frame.escaping))):
                continue
            self._imported[name] = level
            self._record("import", [name], frame, line)
            if (path := self._paths.get(name, "")).endswith(".py"):
                names = self._names.setdefault(name, {})
                self._run_module(
                    _Frame(path, names, certainty=frame.certainty, escaping=frame.escaping)
                )

    def imports_of_absent_names(self) -> Iterable[Step]:
        """`from package import name` asks for a module, if the package has no such variable."""
        # Compiled code can put names anywhere.
        has_compiled = any(not self._paths.get(m, ".py").endswith(".py") for m in self._imported)
        for step in self._unbound:
            package, _, name = (member := min(step.words)).rpartition(".")
            names = self._names[package]
            is_bound = _ANY_NAME in names or (name in names and names[name].module != member)
            may_be_given = not names.keys().isdisjoint({_ANY_PUBLIC_NAME, "__getattr__"})
            if not is_bound and (not may_be_given or (name.startswith("_") and not has_compiled)):
                yield replace(step, is_doubtful=may_be_given)

    def _run_module(self, frame: _Frame) -> None:
        with suppress(RecursionError):
            if (body := self._body_of(frame.path)) is not None:
                self._run(body, frame)
                return
        # It may have done anything.
        frame.bind(_ANY_NAME, _NOTHING)
        self._record("load", [ANYTHING], frame.at_most(Certainty.MAYBE), line=1)

    def _record(self, kind: StepKind, words: Iterable[str], frame: _Frame, line: int) -> None:
        shown, certainty = frozenset(map(printable, words)), frame.certainty
        if kind in frame.escaping:
            certainty = max(certainty, Certainty.MAYBE)
        self.steps.append(Step(kind, shown, certainty, frame.path, line))

    def _place(self, frame: _Frame) -> shapes.Place:
        return shapes.Place(self._library_format, "/" in installed_path(frame.path))

    def _run(self, body: Iterable[ast.stmt], frame: _Frame) -> frozenset[_Guard]:
        """The guards whose failure decides whether the block is left early."""
        deciding: frozenset[_Guard] = frozenset()
        for node in decided(body, self._place(frame)):
            guards = self._statement(node, frame)
            if shapes.may_leave(node):
                deciding |= guards
                frame = frame.at_most(Certainty.MAYBE).after(guards)
        return deciding

    def _statement(self, node: ast.stmt, frame: _Frame) -> frozenset[_Guard]:
        maybe = frame.at_most(Certainty.MAYBE)
        match node:
            case ast.If():
                return self._choose(node.test, node.body, node.orelse, frame)
            case ast.Try() | ast.TryStar():
                return self._try(node, frame)
            case ast.With():
                return self._with(node, frame)
            case ast.For():
                return self._for(node, frame)
            case ast.While():
                return self._run([*node.body, *node.orelse], maybe)
            case ast.Match():
                return self._run((part for case in node.cases for part in case.body), maybe)
            case ast.Import():
                for alias in node.names:
                    self.import_module(alias.name, frame, node.lineno)
                    bound = alias.name if alias.asname else alias.name.partition(".")[0]
                    frame.bind(alias.asname or bound, _Value(module=bound))
            case ast.ImportFrom():
                self._import_from(node, frame)
            case ast.FunctionDef():
                frame.bind(node.name, _Value(function=(node, frame)))
            case ast.AsyncFunctionDef():
                frame.bind(node.name, _NOTHING)
            case ast.ClassDef():
                self._define_class(node, frame)
            case ast.Global():
                frame.shared.update(node.names if frame.outer else ())
            case ast.Assign():
                self._assign(node.targets, self._evaluate(node.value, frame), frame)
            case ast.AnnAssign() | ast.AugAssign() if node.value:
                self._assign([node.target], self._evaluate(node.value, frame), frame)
            case ast.Return():
                frame.bind("return", self._evaluate(node.value, frame) if node.value else _FALSE)
            case ast.Assert():
                self._choose(node.test, [], [ast.Raise()], frame)
            case ast.Expr():
                self._evaluate(node.value, frame)
        if shapes.always_fails([node]):
            self._need(frame.failed, maybe)
        return frozenset()

    def _choose(
        self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt], frame: _Frame
    ) -> frozenset[_Guard]:
        def on_failure(node: ast.expr) -> bool | None:
            if isinstance(node, ast.Call) and not self._evaluate(node.func, frame).function:
                return None
            value = self._evaluate(node, frame)
            return value.is_true if value.guards else None

        guards = deciding = self._evaluate(test, frame).guards
        outcome = shapes.holds(test, self._place(frame), on_failure) if guards else None
        for branch, is_body in ((body, True), (orelse, False)):
            if outcome == is_body and shapes.always_fails(branch):
                self._need(guards, frame)
            failed = guards if outcome in (is_body, None) else frozenset()
            deciding |= self._run(branch, frame.at_most(Certainty.MAYBE).after(failed))
        return deciding

    def _try(self, node: ast.Try | ast.TryStar, frame: _Frame) -> frozenset[_Guard]:
        maybe = frame.at_most(Certainty.MAYBE)
        if not any(map(shapes.catches_a_failed_load, node.handlers)):
            # A handler may raise another error, which one further out does catch.
            inner = replace(frame, escaping=frozenset()) if node.handlers else frame
            deciding = self._run([*node.body, *node.orelse], inner)
            # These lead to no import that works, or handle another kind of error.
            for handler in node.handlers:
                self._run(handler.body, frame.at_most(Certainty.GUARDED))
            return deciding | self._run(node.finalbody, frame)
        handlers = list(filter(shapes.catches_a_failed_load, node.handlers))
        guard = self._guarded(node.body, frame, [handler.type for handler in handlers])
        self._run(node.orelse, replace(maybe, within=guard))
        handling = replace(maybe, within=guard).after({guard})
        for handler in handlers:
            # It tries the same name outside the package, where the wheel has no such module.
            if shapes.retried_names(node.body, handler.body) - self._paths.keys():
                self._need({guard}, maybe)
            handling.bind(handler.name or "", _NOTHING)
            self._run(handler.body, handling)
        return self._run(node.finalbody, frame) | {guard}

    def _guarded(
        self, body: list[ast.stmt], frame: _Frame, errors: Iterable[ast.expr | None]
    ) -> _Guard:
        guard, escaping = _Guard(body, frame), frozenset(shapes.uncaught(errors))
        if frame.certainty == Certainty.GUARDED:
            escaping &= frame.escaping
        self._run(
            body, replace(frame, certainty=Certainty.GUARDED, within=guard, escaping=escaping)
        )
        return guard

    def _need(self, guards: Iterable[_Guard], frame: _Frame) -> None:
        """Here the import ends if those blocks failed, so they are followed again as unguarded."""
        for guard in sorted(guards, key=lambda guard: (guard.frame.path, guard.body[0].lineno)):
            if frame.certainty > guard.need:
                guard.need = frame.certainty
                self._run(guard.body, replace(guard.frame.at_most(guard.need), within=guard))

    def _with(self, node: ast.With, frame: _Frame) -> frozenset[_Guard]:
        for item in node.items:
            value = self._evaluate(item.context_expr, frame)
            self._assign(filter(None, [item.optional_vars]), value, frame)
        certainty = min(shapes.certainty_within(item.context_expr) for item in node.items)
        if certainty == Certainty.GUARDED:
            errors = (e for item in node.items for e in getattr(item.context_expr, "args", ()))
            return frozenset([self._guarded(node.body, frame, errors)])
        return self._run(node.body, frame.at_most(certainty))

    def _for(self, node: ast.For, frame: _Frame) -> frozenset[_Guard]:
        deciding: frozenset[_Guard] = frozenset()
        if isinstance(node.iter, ast.List | ast.Tuple) and isinstance(node.target, ast.Name):
            for element in node.iter.elts[:_MOST_CALLS]:
                frame.names[node.target.id] = self._evaluate(element, frame)
                deciding |= self._run(node.body, frame)
                if shapes.may_leave(node):
                    frame = frame.at_most(Certainty.MAYBE)
            if len(node.iter.elts) <= _MOST_CALLS:
                return deciding | self._run(node.orelse, frame.after(deciding))
        maybe = frame.at_most(Certainty.MAYBE)
        self._assign([node.target], self._evaluate(node.iter, frame), frame)
        deciding |= self._run(node.body, maybe)
        return deciding | self._run(node.orelse, maybe.after(deciding))

    def _define_class(self, node: ast.ClassDef, frame: _Frame) -> None:
        """Objects are not followed. A class stands for its constructor, and members go by name."""
        scope = ChainMap(frame.names, *frame.outer.maps)
        inner = replace(frame, names={}, outer=scope, within=None)
        self._run((part for part in node.body if not isinstance(part, ast.FunctionDef)), inner)
        for name, value in inner.names.items():
            frame.bind(f".{name}", value)
        bases = (self._evaluate(base, frame).function for base in node.bases)
        constructor = next(filter(None, bases), None)
        for method in (part for part in node.body if isinstance(part, ast.FunctionDef)):
            if method.name in ("__new__", "__init__"):
                constructor = method, frame
            else:
                # With a namesake, it is only a guess that this one is meant.
                has_namesake = frame.look_up(f".{method.name}").function
                home = frame.at_most(Certainty.MAYBE) if has_namesake else frame
                frame.bind(f".{method.name}", _Value(function=(method, home)))
        frame.bind(node.name, _Value(function=constructor))

    def _import_from(self, node: ast.ImportFrom, frame: _Frame) -> None:
        if not (module := absolute_module(node.module, node.level, frame.path)):
            return
        self.import_module(module, frame, node.lineno)
        for alias in node.names:
            if alias.name == "*":
                frame.names.update(self._names.get(module, {_ANY_PUBLIC_NAME: _NOTHING}))
                continue
            value, member = self._names.get(module, {}).get(alias.name), f"{module}.{alias.name}"
            if value and not value.is_bound:
                self._need(value.guards, frame.at_most(Certainty.MAYBE))
            is_module = member in self._paths or module in self._namespaces
            if is_module and (value is None or value.module == member):
                self.import_module(member, frame, node.lineno)
            elif value is None and self._paths.get(module, "").endswith("/__init__.py"):
                if not alias.name.startswith("__") and module in self._names:
                    step = Step(
                        "import", frozenset([member]), frame.certainty, frame.path, node.lineno
                    )
                    self._unbound.append(step)
                if frame.names is self._names.get(module):
                    continue
            frame.bind(alias.asname or alias.name, value or _Value(module=member))

    def _assign(self, targets: Iterable[ast.expr], value: _Value, frame: _Frame) -> None:
        for target in targets:
            key = shapes.assigned_key(target)
            if key == ON_PATH and HERE in value.words:
                self._record("search", value.words | {ON_PATH}, frame, target.lineno)
            for name in shapes.assigned_names(target):
                frame.bind(name, value | _OWN_SEARCH if key == OWN_SEARCH else value)

    def _evaluate(self, node: ast.AST, frame: _Frame) -> _Value:
        match node:
            case ast.Constant(value=str(text)):
                return (
                    _Value(frozenset([shapes.as_pattern(text)]))
                    if shapes.may_be_path(text)
                    else _NOTHING
                )
            case ast.Constant():
                return _NOTHING if node.value else _FALSE
            case ast.Lambda():
                return _NOTHING
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in LOAD_FLAGS:
                return _Value(frozenset([name]))
            case ast.Name(id="__file__" | "__path__"):
                return _Value(frozenset([HERE]))
            case ast.Name():
                return frame.look_up(node.id)
            case ast.NamedExpr():
                frame.bind(node.target.id, value := self._evaluate(node.value, frame))
                return value
            case ast.Attribute():
                return self._attribute(node, frame)
            case ast.Call():
                return self._call(node, frame)
            case ast.IfExp() | ast.BoolOp():
                frame = frame.at_most(Certainty.MAYBE)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                frame = frame.at_most(Certainty.MAYBE)
                for loop in node.generators:
                    self._assign([loop.target], self._evaluate(loop.iter, frame), frame)
        return self._union(ast.iter_child_nodes(node), frame)

    def _union(self, nodes: Iterable[ast.AST], frame: _Frame) -> _Value:
        words: set[str] = set()
        guards: set[_Guard] = set()
        for node in nodes:
            value = self._evaluate(node, frame)
            words |= value.words
            guards |= value.guards
        if len(words) > _MOST_WORDS:
            words = {ANYTHING}
        return _Value(frozenset(words), guards=frozenset(guards)) if words or guards else _NOTHING

    def _attribute(self, node: ast.Attribute, frame: _Frame) -> _Value:
        owner = self._evaluate(node.value, frame)
        if not owner.is_true and frame.certainty == Certainty.ALWAYS:
            self._need(owner.guards, frame)  # None has no such attribute
        if owner.module:
            member = self._names.get(owner.module, {}).get(node.attr)
            return member or _Value(module=f"{owner.module}.{node.attr}")
        member = frame.look_up(f".{node.attr}")
        return replace(member, words=owner.words | member.words) if owner.words else member

    def _call(self, node: ast.Call, frame: _Frame) -> _Value:
        callee, name = self._evaluate(node.func, frame), shapes.called_name(node)
        given = self._union([*node.args, *(keyword.value for keyword in node.keywords)], frame)
        if any(keyword.arg == OWN_SEARCH for keyword in node.keywords):
            given |= _OWN_SEARCH
        if callee.function:
            result = self._enter(*callee.function, given, frame)
            return replace(result, words=(given | result).words)
        name = (callee.module or name).rpartition(".")[2]
        is_compiled = any(word.endswith((".so", ".pyd")) for word in given.words)
        if shapes.is_loader(name) or (name in shapes.IMPORTS_A_FILE and is_compiled):
            if shapes.names_a_file(node) and given.words <= LOAD_FLAGS | {HERE}:
                given |= _UNKNOWN
            self._record("load", given.words, frame, node.lineno)
            owner = "" if node.args else (callee.module or "").partition(".")[0]
            is_literal = any(isinstance(arg, ast.Constant) for arg in node.args[:1])
            is_literal &= name in ("CDLL", "LoadLibrary", "dlopen")
            self.steps[-1] = replace(self.steps[-1], owner=owner, is_literal=is_literal)
            return _NOTHING
        if shapes.is_runner(callee.module) and node.args:
            program = self._evaluate(shapes.program_of(node), frame)
            self._record("run", program.words, frame, node.lineno)
        elif name in shapes.ADDS_DLL_FOLDER:
            self._record("search", given.words, frame, node.lineno)
        elif name in ("import_module", "__import__") and node.args:
            self._import_by_name(node, frame)
        elif name in shapes.FINDS_OWN_FILES and self._is_own(given.words):
            given = _Value(given.words | {HERE})
        elif name in shapes.READS_THE_DISK:
            given |= _UNKNOWN
        elif name in shapes.ADDS_TO_LIST and isinstance(node.func, ast.Attribute):
            self._assign([node.func.value], given, frame)
        elif name in shapes.MAKES_NAMES:
            # Whose names they are is not followed, so any package that is starting may get them.
            for package in parents_of(absolute_module("_", 1, frame.path)):
                self._names.get(package, {})[_ANY_NAME] = _NOTHING
        return _Value(callee.words) | given

    def _is_own(self, words: Set[str]) -> bool:
        """`__name__` and `__package__` leave no word."""
        return not words or any(word in self._paths for word in words)

    def _import_by_name(self, node: ast.Call, frame: _Frame) -> None:
        words = self._evaluate(node.args[0], frame).words
        if len(words) > 1:
            frame = frame.at_most(Certainty.MAYBE)
        for word in sorted(words):
            level = len(word) - len(word.lstrip("."))
            module = absolute_module(word.lstrip("."), level, frame.path)
            if module in self._paths or ("." in module and isinstance(node.args[0], ast.Constant)):
                self.import_module(module, frame, node.lineno)
            elif module.isidentifier():
                # It may be only a piece of the name, so it can excuse and never accuse.
                self.import_module(module, frame.at_most(Certainty.GUARDED), node.lineno)

    def _enter(
        self, function: ast.FunctionDef, home: _Frame, given: _Value, caller: _Frame
    ) -> _Value:
        key = (function, given.words, caller.certainty, caller.escaping, bool(caller.failed))
        has_room = caller.depth < _DEEPEST_CALL and self._calls[function] < _MOST_CALLS
        if key not in self._results and has_room:
            self._calls[function] += 1
            self._results[key] = _NOTHING
            outer = ChainMap(home.names, *home.outer.maps)
            certainty = min(caller.certainty, max(home.certainty, Certainty.MAYBE))
            frame = _Frame(home.path, {}, outer, certainty, caller.depth + 1)
            frame = replace(frame, failed=caller.failed, escaping=caller.escaping)
            if not shapes.runs_when_called(function):
                frame = frame.at_most(Certainty.MAYBE)
            given = _Value((given | self._union(function.args.defaults, frame)).words)
            frame.names.update(dict.fromkeys(shapes.parameters(function), given))
            deciding = self._run(function.body, frame)
            result = frame.names.get("return", _NOTHING)
            self._results[key] = replace(result, guards=result.guards | deciding)
        return self._results.get(key, _NOTHING)


def absolute_module(module: str | None, level: int, path: str) -> str:
    package = installed_path(path).split("/")[:-1]
    if level > len(package):
        return ""
    parts = package[: len(package) - level + 1] if level else []
    return ".".join([*parts, module] if module else parts)
