"""Find the Python files that do not parse. As a script, it reads and answers in marshal."""

import marshal
import symtable
import sys


def unparsable(texts: dict[str, bytes]) -> list[str]:
    paths = []
    for path, text in texts.items():
        try:
            # The same parser as `ast` has, without the time to make objects of its tree.
            symtable.symtable(text, "<unknown>", "exec")  # type: ignore[arg-type]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            paths.append(path)
    return paths


if __name__ == "__main__":
    sys.stdout.buffer.write(marshal.dumps(unparsable(marshal.loads(sys.stdin.buffer.read()))))
