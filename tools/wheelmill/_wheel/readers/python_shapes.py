"""The shapes of Python code that matter when following an import."""

import ast
import re
from collections.abc import Iterable, Iterator

from wheelmill._wheel.facts import Certainty

# What these return comes from the disk, and not from the strings that they are given.
READS_THE_DISK = frozenset(["glob", "iglob", "rglob", "iterdir", "listdir", "scandir", "walk"])
READS_THE_DISK |= {"read", "read_text", "readlines", "load", "safe_load"}
IMPORTS_A_FILE = frozenset(["spec_from_file_location", "ExtensionFileLoader"])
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
_LONGEST_PATH = 200
_SHORT_LINES, _LONG_LINES = 15, 100
_OUTERMOST_STATEMENT = re.compile(rb"^(?=[\w@])", re.MULTILINE)
_LEAVES = (ast.Return, ast.Break, ast.Continue)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# By the format of the wheel's libraries.
_ON_SYSTEM = {
    "elf": {"sys.platform": "linux", "os.name": "posix", "platform.system()": "Linux"},
    "pe": {"sys.platform": "win32", "os.name": "nt", "platform.system()": "Windows"},
}


def may_load(text: bytes) -> bool:
    is_marked = any(mark in text for mark in _LOADER_MARKS)
    return bool(is_marked or _HELPER.search(text) or _QUOTED_LIBRARY.search(text))


def lightened(text: bytes) -> bytes:
    """The text with its long definitions blanked, unless it may load a library.

    Parsing is most of the cost of following an import, and they are most of the text.
    """
    if may_load(text):
        return text
    return b"".join(map(_blanked, _OUTERMOST_STATEMENT.split(text)))


def _blanked(statement: bytes) -> bytes:
    lines = statement.count(b"\n")
    if lines <= _SHORT_LINES or statement.count(b'"""') % 2 or statement.count(b"'''") % 2:
        return statement
    if not statement.startswith((b"def ", b"class ")):
        return statement
    # A function that sets a package up may import or run something, but is never very long.
    if lines <= _LONG_LINES and (b"import" in statement or b"subprocess" in statement):
        return statement
    return b"def _(): pass" + b"\n" * lines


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


def parameters(function: ast.FunctionDef) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]


def runs_when_called(function: ast.FunctionDef) -> bool:
    """A decorator may put the call off, and a method is only guessed from its name."""
    if parameters(function)[:1] in (["self"], ["cls"]):
        return False
    if any(
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield) for node in function.body
    ):
        return False
    return all("cache" in ast.unparse(decorator) for decorator in function.decorator_list)


def may_leave(node: ast.AST) -> bool:
    """Whether the statements after it may be skipped without an error."""
    if isinstance(node, _LEAVES):
        return True
    if isinstance(node, _DEFINITIONS):
        return False
    blocks = ("body", "orelse", "handlers", "finalbody", "cases")
    return any(may_leave(part) for block in blocks for part in getattr(node, block, ()))


def catches_a_failed_load(handler: ast.ExceptHandler) -> bool:
    names = [name for name in ast.walk(handler.type or ast.Pass()) if isinstance(name, ast.Name)]
    is_for_others = bool(names) and all(name.id in _OTHER_ERRORS for name in names)
    return not is_for_others and (may_leave(handler) or not _always_fails(handler.body))


def _always_fails(body: list[ast.stmt]) -> bool:
    match body[-1:]:
        case [ast.Raise()]:
            return True
        case [ast.Expr(value=ast.Call() as call)]:
            return called_name(call) == "exit"
        case [ast.If() as choice]:
            return _always_fails(choice.body) and _always_fails(choice.orelse)
    return False


def certainty_within(manager: ast.expr) -> Certainty:
    """Any context manager may swallow an error, unless it is known."""
    name = called_name(manager) if isinstance(manager, ast.Call) else ""
    if name == "suppress":
        return Certainty.GUARDED
    return Certainty.ALWAYS if name in _PLAIN_MANAGERS else Certainty.MAYBE


def decided(body: Iterable[ast.stmt], library_format: str | None) -> Iterator[ast.stmt]:
    """The statements, with each `if` whose outcome is known replaced by the branch that runs."""
    for node in body:
        outcome = _holds(node.test, library_format) if isinstance(node, ast.If) else None
        if isinstance(node, ast.If) and outcome is not None:
            yield from decided(node.body if outcome else node.orelse, library_format)
        else:
            yield node


def _holds(test: ast.expr, library_format: str | None) -> bool | None:
    match test:
        case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return False
        case ast.Name(id="__package__"):
            return True
        case ast.UnaryOp(ast.Not(), operand):
            return None if (outcome := _holds(operand, library_format)) is None else not outcome
        case ast.BoolOp(operator, values):
            outcomes = {_holds(value, library_format) for value in values}
            deciding = isinstance(operator, ast.Or)
            if deciding in outcomes:
                return deciding
            return None if None in outcomes else not deciding
        case ast.Compare(ast.Name(id="__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return False
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as comparison], [ast.Constant(str(text))]):
            if known := _text_of(left, library_format):
                return (known == text) == isinstance(comparison, ast.Eq)
        case ast.Call(ast.Attribute(owner, "startswith"), [ast.Constant(str(text))]):
            if known := _text_of(owner, library_format):
                return known.startswith(text)
    return None


def _text_of(node: ast.expr, library_format: str | None) -> str | None:
    if isinstance(node, ast.Name):
        return None
    return _ON_SYSTEM.get(library_format or "", {}).get(ast.unparse(node))
