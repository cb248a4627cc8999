"""`python -m tile_attn_as_flash`: says what `import flash_attn` gives here."""

import argparse

from tile_attn_as_flash import FLASH_ATTN_VERSION, _finding

__all__: list[str] = []


def _main() -> None:
    argparse.ArgumentParser(prog="python -m tile_attn_as_flash", description=__doc__).parse_args()
    if other := _finding.other_package():
        print(f"flash_attn is {other.origin}, so tile-attn-as-flash is not in use.")
    else:
        print(
            "flash_attn is tile-attn-as-flash, and not flash-attn. It has the interface of "
            f"flash-attn {FLASH_ATTN_VERSION}, and runs on tile-attn.\n"
            "`python -m tile_attn` tests that."
        )


if __name__ == "__main__":
    _main()
