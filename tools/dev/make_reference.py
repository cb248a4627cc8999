"""Write the reference pages that come from the code, and the JSON Schema of matrix.yaml.

python tools/dev/make_reference.py
"""

from pathlib import Path

from reference import api, commands, functions, matrix_schema
from wheelmill._base.files import write_text

ROOT = Path(__file__).parents[2]
_NOTICE = "<!-- tools/dev/make_reference.py writes this page from the code. Do not edit it. -->\n\n"


def generated() -> dict[Path, str]:
    pages = ROOT / "docs/reference"
    return {
        pages / "api.md": _NOTICE + api.page(),
        pages / "commands.md": _NOTICE + commands.page(),
        pages / "tile-attn.md": _NOTICE + functions.page(ROOT / "packages/tile-attn/src"),
        ROOT / "tools/wheelmill/_project/matrix.schema.json": matrix_schema.text(pages),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        write_text(path, text)
