"""Time `verify` and `inspect` on a wheel that holds much Python, beside another wheelmill.

    python tools/dev/benchmarks/much_python.py WHEEL --baseline PATH/TO/bin/wheelmill

The sides take turns, so that both meet the same load.
"""

import argparse
import statistics
import sys
from pathlib import Path

from verify_speed import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--baseline", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    sides = ([args.baseline], [sys.executable, "-m", "wheelmill"])
    for command in ("verify", "inspect"):
        rounds = [
            [measure([*side, command, args.wheel], fine=(0, 1)).seconds for side in sides]
            for _ in range(args.rounds)
        ]
        baseline, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"{command}: {ours:.1f} s against {baseline:.1f} s, {baseline / ours:.1f}x as fast")


if __name__ == "__main__":
    main()
