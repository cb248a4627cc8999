"""What a shell script would do, as far as reading it can tell. Nothing is run.

Text that cannot be known has UNKNOWN in its place, and a condition that cannot is None.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from wheelmill._base.errors import InputError

UNKNOWN = "\0"
_MAX_FILE, _MAX_TEXT, _MAX_DEPTH, _MAX_WORK = 10**6, 4000, 4, 300_000
_SUBSTITUTION = r"`[^`]*`|\$\((?:[^()]|\([^()]*\))*+\)"
_QUOTED = rf"""\\.|'[^']*'|"(?:{_SUBSTITUTION}|\\.|[^"\\])*+"|{_SUBSTITUTION}|\$\{{[^{{}}]*\}}"""
_ASSIGNMENT = re.compile(rf"([A-Za-z_]\w*)(\+?)=((?:{_QUOTED}|\S)*+)\s*")
_EXPANSION = re.compile(rf"{_SUBSTITUTION}|\$\{{(\w+)([^{{}}]*)\}}|\$([A-Za-z_]\w*|\d)")
_TO_LATER_STEPS = re.compile(r"echo\s+(.*?)\s*(?:>>|\|\s*tee -a)\s*\"?\$\{?GITHUB_ENV\b.*")
_CALL = re.compile(r"(?:(source|\.)\s+|(?:ba)?sh\s+(?:-\w+\s+)*)?(\S+\.(?:sh|bash))(?:\s+(.*))?")
_INNER_CALL = re.compile(r"\b(?:ba)?sh ()(\S+\.(?:sh|bash))\b()")  # as by docker or timeout
_FUNCTION = re.compile(r"(?:function\s+[\w-]+|[\w-]+\s*\(\))[\s()]*\{?")

Maybe = bool | None


@dataclass(frozen=True)
class Found:
    """A value of the project's, and the `file:line` that it is from."""

    text: str
    where: str


@dataclass(frozen=True)
class Command(Found):
    typed: str  # before its variables were filled in
    is_sure: bool  # False: it lies in a branch that may or may not be taken
    variables: Mapping[str, Found]

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", self.text[:_MAX_TEXT])  # many patterns search it

    def with_plain_variables(self) -> str:
        """Filled in also inside a `$( )` whose output is not known."""
        unknown = Found(UNKNOWN, "")
        return re.sub(
            r"\$\{?(\w+)\}?", lambda m: self.variables.get(m[1], unknown).text, self.typed
        )


@dataclass
class _Branch:
    is_open: Maybe
    was_taken: Maybe = False  # one of the earlier branches
    subject: str | None = None  # of a `case`
    assigned: list[str] = field(default_factory=list)


def both(*answers: Maybe) -> Maybe:
    return False if False in answers else None if None in answers else True


def either(*answers: Maybe) -> Maybe:
    return True if True in answers else None if None in answers else False


def negated(answer: Maybe) -> Maybe:
    return None if answer is None else not answer


class Repository:
    """Its files, and a limit on the reading, since scripts and matrices multiply each other."""

    def __init__(self, root: Path) -> None:
        self.root, self._work = root.resolve(), 0

    def read(self, name: str | Path) -> str | None:
        """None for what is missing, huge or outside."""
        try:
            path = (self.root / name).resolve()
            if self.root in path.parents and path.is_file() and path.stat().st_size <= _MAX_FILE:
                return path.read_text(encoding="utf-8-sig", errors="replace")
        except (OSError, ValueError, RuntimeError):
            pass
        return None

    def spend(self, work: int = 1) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise InputError("too-large", "Its jobs and scripts multiply past what init reads.")


class Shell:
    def __init__(self, repository: Repository, variables: Mapping[str, Found]) -> None:
        self.commands: list[Command] = []
        self.variables = variables  # replaced at each change, so that a command keeps its own
        self.for_later_steps: dict[str, Found] = {}
        self._repository, self._depth = repository, 0
        self._branches: list[_Branch] = []

    def read(self, script: str, file: str, first_line: int = 1, runs: Maybe = True) -> None:
        outer = self._branches
        self._branches = [_Branch(both(runs, self._runs()))]
        for number, line in _lines(script, first_line):
            self._repository.spend(1 + len(line) // 100)
            for statement in _split(line, ";+")[::2]:
                self._statement(statement, f"{file}:{number}")
        self._branches, assigned = outer, self._branches[0].assigned
        if outer:
            outer[-1].assigned += assigned

    def skim(self, script: str, file: str, first_line: int) -> None:
        """For another language. Its lines stay as typed, and none is sure to run."""
        for number, line in _lines(script, first_line):
            self._repository.spend()
            self.commands.append(Command(line, f"{file}:{number}", "", False, self.variables))

    def _runs(self) -> Maybe:
        return both(*(branch.is_open for branch in self._branches))

    def _go_on(self, matches: Maybe) -> None:
        """To the next branch. What one sets that may not be taken is known only inside it."""
        *outer, branch = self._branches
        if branch.is_open is None:
            known = (name for name in branch.assigned if name in self.variables)
            lost = {name: Found(UNKNOWN, self.variables[name].where) for name in known}
            self.variables = {**self.variables, **lost}
        outer[-1].assigned += branch.assigned
        branch.assigned, branch.was_taken = [], either(branch.was_taken, branch.is_open)
        branch.is_open = both(negated(branch.was_taken), matches)

    def _statement(self, text: str, where: str) -> None:
        branch, is_nested = self._branches[-1], len(self._branches) > 1
        if branch.subject is not None and (arm := re.match(r"\(?([^()=]+)\)\s*", text)):
            patterns = (self._word(pattern.strip()) for pattern in arm[1].split("|"))
            self._go_on(either(*(_matches(branch.subject, pattern) for pattern in patterns)))
            text = text[arm.end() :]
        word, _, rest = text.partition(" ")
        if word == "if":
            self._branches.append(_Branch(self._chain(rest, where, is_condition=True)))
        elif word == "elif" and is_nested:
            self._go_on(self._chain(rest, where, is_condition=True))
        elif word in ("else", "then", "do"):
            if word == "else" and is_nested:
                self._go_on(True)
            self._chain(rest, where)
        elif case := re.match(r"case\s+(.+?)\s+in\b\s*", text):
            self._branches.append(_Branch(False, subject=self._word(case[1])))
            self._statement(text[case.end() :], where)
        elif _FUNCTION.fullmatch(text) or text.endswith(" {"):
            self._branches.append(_Branch(None))
        elif word in ("fi", "esac", "}"):
            if is_nested:
                self._go_on(False)
                self._branches.pop()
        else:
            self._chain(text, where)

    def _chain(self, text: str, where: str, is_condition: bool = False) -> Maybe:
        """Commands joined by && and ||. Outside a condition, one that is no test succeeds."""
        parts = ["&&", *_split(text, r"&&|\|\|")]
        status: Maybe = True
        for operator, command in zip(parts[::2], parts[1::2], strict=True):
            result: Maybe = None
            if test := re.fullmatch(r"\[\[? (.*?) \]\]?", command):
                result = self._test(test[1])
            elif not is_condition:
                self._branches.append(_Branch(status if operator == "&&" else negated(status)))
                if command and (runs := self._runs()) is not False:
                    self._command(command, where, runs)
                self._go_on(False)
                self._branches.pop()
                result = True
            status = both(status, result) if operator == "&&" else either(status, result)
        return status

    def _test(self, text: str) -> Maybe:
        for operator, join in ((r"\|\|", either), ("&&", both)):
            if len(parts := _split(text, operator)[::2]) > 1:
                return join(*map(self._test, parts))
        match [self._word(word) for word in _split(text, r"\s+")[::2]]:
            case [left, "=" | "==" | "!=" as operator, right]:
                is_same = None if UNKNOWN in left else _matches(left, right)
                return negated(is_same) if operator == "!=" else is_same
            case [left, "-lt" | "-le" | "-gt" | "-ge" | "-eq" as operator, right] if (
                left.isdecimal() and right.isdecimal()
            ):
                difference = int(left) - int(right)
                return ("l" if difference < 0 else "g" if difference else "e") in operator
            case ["-v", name]:
                return name in self.variables
            case ["-n" | "-z" as operator, value] if UNKNOWN not in value:
                return bool(value) == (operator == "-n")
        return None

    def _command(self, typed: str, where: str, runs: Maybe) -> None:
        before, rest = self.variables, re.sub(r"^(export|local|readonly|env)\s+", "", typed)
        names = []
        while found := _ASSIGNMENT.match(rest):
            name, rest = found[1], rest[found.end() :]
            value = self._word((f"${{{name}}}" if found[2] else "") + found[3])
            self.commands.append(Command(f"{name}={value}", where, typed, bool(runs), before))
            self.variables = {**self.variables, name: Found(value, where)}
            names.append(name)
        if not rest:
            self._branches[-1].assigned += names
            return
        text = self._word(rest)
        self.commands.append(Command(text, where, typed, bool(runs), self.variables))
        if echo := _TO_LATER_STEPS.fullmatch(rest):
            name, _, value = self._word(echo[1]).partition("=")
            self.for_later_steps[name] = Found(value if runs else UNKNOWN, where)
        if call := _CALL.fullmatch(text) or _INNER_CALL.search(text):
            self._call(call[2], (call[3] or "").split(), runs)
        if not call or not call[1]:  # only a script that is sourced leaves its variables
            self.variables = before

    def _call(self, name: str, arguments: Sequence[str], runs: Maybe) -> None:
        # A job may have the repository in any folder.
        parts = PurePosixPath(name).parts[-8:]
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        name = next((ending for ending in endings if self._repository.read(ending)), "")
        if self._depth < _MAX_DEPTH and (script := self._repository.read(name)):
            numbered = {str(n): Found(text, name) for n, text in enumerate(arguments, 1)}
            self.variables = {**self.variables, **numbered}
            self._depth += 1
            self.read(script, name, runs=runs)
            self._depth -= 1

    def _word(self, typed: str) -> str:
        """With its variables filled in, and without its quotes."""

        def unquoted(found: re.Match[str]) -> str:
            text = found[0]
            if text[0] in "'\\":
                return text.strip("'")
            inner = text[1:-1].replace('\\"', "") if text[0] == '"' else text
            return _EXPANSION.sub(self._expansion, inner)

        text = re.sub(rf"{_QUOTED}|\$\w+", unquoted, typed)
        return text if len(text) <= _MAX_TEXT else UNKNOWN

    def _expansion(self, found: re.Match[str]) -> str:
        if not (name := found[1] or found[3]):
            return self._output(found[0][1:-1].removeprefix("("))
        variable, change = self.variables.get(name), found[2] or ""
        if change.startswith(":-"):
            return variable.text if variable and variable.text else self._word(change[2:])
        if not variable or (change and UNKNOWN in variable.text):
            return UNKNOWN
        return _changed(variable.text, change) if change else variable.text

    def _output(self, pipeline: str) -> str:
        """Of `echo` and the filters with which scripts respell a version."""
        first, *filters = _split(pipeline.strip(), r"\|")[::2]
        if call := _CALL.fullmatch(first):
            variables = self.variables
            self._call(self._word(call[2]), self._word(call[3] or "").split(), self._runs())
            self.variables = variables
        text = self._word(first[5:].strip()) if first.startswith("echo ") else UNKNOWN
        for each in filters:
            text = UNKNOWN if UNKNOWN in text else _filtered(text, " ".join(words(each)))
        return text


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _lines(script: str, first: int) -> Iterator[tuple[int, str]]:
    """Without comments and here-documents, and with continued lines joined."""
    joined, start, end_of_document = "", first, None
    for number, line in enumerate(script.splitlines(), first):
        if end_of_document:
            end_of_document = None if line.strip() == end_of_document else end_of_document
            continue
        start, joined = start if joined else number, joined + line.strip()
        if joined.endswith("\\"):
            joined = joined[:-1]
            continue
        line, joined = _split(joined[:_MAX_TEXT], r"(?:^|\s)#")[0], ""
        if document := re.search(r"(?<!<)<<-?\s*['\"]?([A-Za-z_]\w*)", line):
            end_of_document = document[1]
        if line:
            yield start, line


def _split(text: str, separator: str) -> list[str]:
    """The parts and the separators between them, in turn. Quotes and [[ ]] keep text together."""
    parts, start = [], 0
    for found in re.finditer(rf"{_QUOTED}|\[\[ .*? \]\]|(?P<cut>{separator})", text):
        if found["cut"]:
            parts += [text[start : found.start()].strip(), found["cut"]]
            start = found.end()
    return [*parts, text[start:].strip()]


def _matches(text: str, pattern: str) -> Maybe:
    if pattern == "*":
        return True
    return None if UNKNOWN in text + pattern else fnmatchcase(text, pattern)


def _changed(text: str, change: str) -> str:
    """As in ${A//./} and ${A%.*}."""
    if found := re.fullmatch(r"/(/?)\\?([\w.-]+)(?:/([\w.-]*))?", change):
        return text.replace(found[2], found[3] or "", -1 if found[1] else 1)
    if found := re.fullmatch(r"(##?|%%?)([\w.*-]+)", change):
        is_start, cuts = found[1][0] == "#", range(len(text) + 1)
        for cut in reversed(cuts) if found[1] in ("##", "%") else cuts:
            if fnmatchcase(text[:cut] if is_start else text[cut:], found[2]):
                return text[cut:] if is_start else text[:cut]
        return text
    return UNKNOWN


def _filtered(text: str, command: str) -> str:
    # No repetition in the pattern, so that a project's own cannot take long.
    if found := re.fullmatch(r"sed (?:-e )?s/((?:\\\.|[\w.^$-])+)/([\w.-]*)/(g?)", command):
        return re.sub(found[1], found[2], text, count=0 if found[3] else 1)
    if found := re.fullmatch(r"tr -d ([._-]+)", command):
        return "".join(letter for letter in text if letter not in found[1])
    if found := re.fullmatch(r"cut -d ?(.) -f ?(\d?)([-,]?)(\d?)", command):
        last = int(found[4] or (9 if found[3] else found[2] or 1))
        return found[1].join(text.split(found[1])[int(found[2] or 1) - 1 : last])
    if found := re.fullmatch(r"""awk -F ?\\?(.) \{ ?print((?: ?(?:\$\d|"[^"]*"))+) ?\}""", command):
        fields = [text, *text.split(found[1]), *[""] * 9]
        items = re.findall(r'\$(\d)|"([^"]*)"', found[2])
        return "".join(fields[int(number)] if number else plain for number, plain in items)
    return UNKNOWN
