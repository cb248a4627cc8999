"""The shapes of Python code that matter when following an import."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from wheelmill._wheel.facts import Certainty, StepKind

# What these return comes from the disk, and not from the strings that they are given.
READS_THE_DISK = frozenset(["glob", "iglob", "rglob", "iterdir", "listdir", "scandir", "walk"])
READS_THE_DISK |= {"read", "read_text", "readlines", "load", "safe_load"}
IMPORTS_A_FILE = frozenset(["spec_from_file_location", "ExtensionFileLoader"])
ADDS_DLL_FOLDER = frozenset(["add_dll_directory", "AddDllDirectory", "SetDllDirectoryW"])
FINDS_OWN_FILES = frozenset(["files", "resource_filename", "find_spec", "getfile"])
MAKES_NAMES = frozenset(["globals", "locals", "vars", "setattr", "exec"])
ADDS_TO_LIST = frozenset(["append", "extend", "insert", "add"])

# ctypes', cffi's and torch's, and the helpers that many packages name alike.
_LOADER = re.compile(
    r"CDLL|PyDLL|WinDLL|LoadLibrary\w*|dlopen|setdlopenflags|_?(pre)?load_\w*(lib|library|dlls?)"
)
_LOADER_MARKS = (b"DLL", b"LoadLibrary", b"dlopen", b"preload")
_HELPER = re.compile(rb"_lib(?:(?:rary)?\(|(?<=load_lib))")
_QUOTED_LIBRARY = re.compile(rb"""\.so[\d.]*["']""")
_RUNNER = re.compile(r"subprocess\.(run|call|check_call|check_output|Popen)|os\.exec[lv]\w*")
_PLAIN_MANAGERS = ("catch_warnings", "as_file", "path", "open", "add_dll_directory")
_OTHER_ERRORS = ("KeyError", "ValueError", "TypeError", "IndexError", "NameError", "AttributeError")
# What each catches of a compiled module's failure, and of a library's. Any other may catch both.
_CATCHES: dict[str, set[StepKind]] = {
    name: set() for name in (*_OTHER_ERRORS, "ModuleNotFoundError")
}
_CATCHES |= {"ImportError": {"import"}, "OSError": {"load"}, "FileNotFoundError": {"load"}}
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(\(\w+\))?[sd]")
_PLAIN_DECORATOR = re.compile(r"cache|^(static|class)method$")
_LONGEST_PATH = 200
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
_LEAVES = (ast.Return, ast.Break, ast.Continue)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# By the format of the wheel's libraries.
_ON_SYSTEM = {
    "elf": {"sys.platform": "linux", "os.name": "posix", "platform.system()": "Linux"},
    "pe": {"sys.platform": "win32", "os.name": "nt", "platform.system()": "Windows"},
}


class Place(NamedTuple):
    """What is known of where a module runs."""

    library_format: str | None
    is_in_package: bool


def may_load(text: bytes) -> bool:
    is_marked = any(mark in text for mark in _LOADER_MARKS)
    return bool(is_marked or _HELPER.search(text) or _QUOTED_LIBRARY.search(text))


def is_loader(name: str) -> bool:
    return _LOADER.fullmatch(name) is not None


def names_a_file(call: ast.Call) -> bool:
    """Neither `CDLL(None)`, which is the process itself, nor a call that only sets flags."""
    is_none = any(isinstance(arg, ast.Constant) and arg.value is None for arg in call.args[:1])
    return not is_none and called_name(call) != "setdlopenflags"


def is_runner(dotted_name: str | None) -> bool:
    return _RUNNER.fullmatch(dotted_name or "") is not None


def program_of(call: ast.Call) -> ast.expr:
    command = call.args[0]
    if isinstance(command, ast.List | ast.Tuple) and command.elts:
        return command.elts[0]
    return command


def called_name(call: ast.Call) -> str:
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return call.func.id if isinstance(call.func, ast.Name) else ""


def may_be_path(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_PATH and " " not in text and "\n" not in text


def as_pattern(text: str) -> str:
    """A template for `format` or `%` fits any name in its gaps."""
    pattern = _PLACEHOLDER.sub("*", text)
    return pattern if pattern.rpartition("/")[2].strip("*._-") else text


def assigned_names(target: ast.expr) -> Iterator[str]:
    """An attribute goes by its name after a dot."""
    match target:
        case ast.Name():
            yield target.id
        case ast.Attribute():
            yield f".{target.attr}"
        case ast.Tuple() | ast.List():
            for element in target.elts:
                yield from assigned_names(element)
        case ast.Subscript() | ast.Starred():
            yield from assigned_names(target.value)


def assigned_key(target: ast.expr) -> object:
    if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
        return target.slice.value
    return None


def parameters(function: ast.FunctionDef) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]


def runs_when_called(function: ast.FunctionDef) -> bool:
    """A generator or a decorator may put the call off."""
    if any(
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield) for node in function.body
    ):
        return False
    return all(_PLAIN_DECORATOR.search(ast.unparse(each)) for each in function.decorator_list)


def may_leave(node: ast.AST) -> bool:
    """Whether the statements after it may be skipped without an error."""
    if isinstance(node, _LEAVES):
        return True
    if isinstance(node, _DEFINITIONS):
        return False
    return any(may_leave(part) for block in _BLOCKS for part in getattr(node, block, ()))


def guards_of_mentions(body: Iterable[ast.AST], name: str, is_guarded: bool = False) -> list[bool]:
    """For each import or string with that name, whether a failure there is caught."""
    guards = []
    for node in body:
        is_caught = is_guarded and not isinstance(node, _DEFINITIONS)
        for field, value in ast.iter_fields(node):
            parts = [part for part in (value if isinstance(value, list) else [value]) if part]
            if field in _BLOCKS:
                is_within = is_caught or (field == "body" and _catches(node))
                guards += guards_of_mentions(parts, name, is_within)
            elif any(_names(part, name) for part in parts):
                guards.append(is_guarded)
    return guards


def _catches(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return any(certainty_within(item.context_expr) == Certainty.GUARDED for item in node.items)
    return any(map(catches_a_failed_load, getattr(node, "handlers", ())))


def _names(part: object, name: str) -> bool:
    """`part` is a field of a statement. As text, it is the module of an import."""
    texts = [part] if isinstance(part, str) else []
    for node in ast.walk(part) if isinstance(part, ast.AST) else ():
        if isinstance(node, ast.alias):
            texts.append(node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts += filter(may_be_path, [node.value])
    return any(name in re.split(r"[./\\]", text) for text in texts)


def catches_a_failed_load(handler: ast.ExceptHandler) -> bool:
    names = [name for name in ast.walk(handler.type or ast.Pass()) if isinstance(name, ast.Name)]
    is_for_others = bool(names) and all(name.id in _OTHER_ERRORS for name in names)
    return not is_for_others and (may_leave(handler) or not always_fails(handler.body))


def uncaught(errors: Iterable[ast.expr | None]) -> set[StepKind]:
    """The kinds of step whose failure to load gets past those exceptions."""
    kinds: set[StepKind] = {"import", "load"}
    for error in errors:
        for each in error.elts if isinstance(error, ast.Tuple) else [error]:
            kinds -= _CATCHES.get(each.id if isinstance(each, ast.Name) else "", {*kinds})
    return kinds


def retried_names(body: Iterable[ast.stmt], handler: Iterable[ast.stmt]) -> set[str]:
    """What the handler imports as a top-level module, after the body tried that very name."""

    def tried(node: ast.stmt) -> list[str]:
        if isinstance(node, ast.ImportFrom):
            return [node.module or "", *(alias.name for alias in node.names)]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    first = {name.rpartition(".")[2] for node in body for name in tried(node)}
    absolute = (node for node in handler if not getattr(node, "level", 0))
    return {name for node in absolute for name in tried(node)[:1]} & first


def always_fails(body: list[ast.stmt]) -> bool:
    match body[-1:]:
        case [ast.Raise()]:
            return True
        case [ast.Expr(value=ast.Call() as call)]:
            return called_name(call) == "exit"
        case [ast.If() as choice]:
            return always_fails(choice.body) and always_fails(choice.orelse)
    return False


def certainty_within(manager: ast.expr) -> Certainty:
    """Any context manager may swallow an error, unless it is known."""
    name = called_name(manager) if isinstance(manager, ast.Call) else ""
    if name == "suppress":
        return Certainty.GUARDED
    return Certainty.ALWAYS if name in _PLAIN_MANAGERS else Certainty.MAYBE


def decided(body: Iterable[ast.stmt], place: Place) -> Iterator[ast.stmt]:
    """The statements, with each `if` whose outcome is known replaced by the branch that runs."""
    for node in body:
        outcome = holds(node.test, place) if isinstance(node, ast.If) else None
        if isinstance(node, ast.If) and outcome is not None:
            yield from decided(node.body if outcome else node.orelse, place)
        else:
            yield node


def holds(
    test: ast.expr,
    place: Place,
    truth_of: Callable[[ast.expr], bool | None] = lambda _: None,
) -> bool | None:
    """None where that cannot be told. `truth_of` knows some variables, as objects or as None."""
    match test:
        case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return False
        case ast.Name(id="__package__") | ast.Compare(
            ast.Constant("."), [ast.In()], [ast.Name(id="__name__")]
        ):
            return place.is_in_package
        case ast.Name() | ast.Attribute():
            return truth_of(test)
        case ast.Compare(left, [ast.IsNot()], [ast.Constant(None)]):
            return truth_of(left)
        case ast.UnaryOp(ast.Not(), operand) | ast.Compare(
            operand, [ast.Is()], [ast.Constant(None | False)]
        ):
            outcome = holds(operand, place, truth_of)
            return None if outcome is None else not outcome
        case ast.BoolOp(operator, values):
            outcomes = {holds(value, place, truth_of) for value in values}
            deciding = isinstance(operator, ast.Or)
            if deciding in outcomes:
                return deciding
            return None if None in outcomes else not deciding
        case ast.Compare(ast.Name(id="__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return False
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as comparison], [ast.Constant(str(text))]):
            if known := _text_of(left, place.library_format):
                return (known == text) == isinstance(comparison, ast.Eq)
        case ast.Compare(
            left, [ast.In() | ast.NotIn() as comparison], [ast.Tuple(e) | ast.List(e)]
        ):
            texts = [each.value for each in e if isinstance(each, ast.Constant)]
            if (known := _text_of(left, place.library_format)) and len(texts) == len(e):
                return (known in texts) == isinstance(comparison, ast.In)
        case ast.Call(ast.Attribute(owner, "startswith"), [ast.Constant(str(text))]):
            if known := _text_of(owner, place.library_format):
                return known.startswith(text)
        case ast.Call():
            return truth_of(test)
    return None


def _text_of(node: ast.expr, library_format: str | None) -> str | None:
    if isinstance(node, ast.Name):
        return None
    return _ON_SYSTEM.get(library_format or "", {}).get(ast.unparse(node))
