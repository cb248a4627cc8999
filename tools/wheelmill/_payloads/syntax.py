"""Find the Python files that do not parse. As a script, it takes a file and answers in marshal."""

import marshal
import symtable
import sys
from pathlib import Path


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
    given = marshal.loads(Path(sys.argv[1]).read_bytes())
    sys.stdout.buffer.write(marshal.dumps(unparsable(given)))
