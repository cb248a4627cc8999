"""Times tile-attn's public functions beside SDPA's back ends, on random data.

python benchmark.py [SUITE ...] [--json FILE] [--plot FILE]
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from suites import SUITES, Table
from timing import setup


def markdown(table: Table) -> str:
    """The first column of figures is ours, and the second the peer that it is judged against."""
    lines = [
        f"### {table.title}\n",
        f"| {table.unit} | {' | '.join(table.columns)} | Ratio |",
        "|---|" + "--:|" * (len(table.columns) + 1),
    ]
    ratios = []
    for case, figures in table.rows.items():
        ratios.append(figures[0] / figures[1])
        cells = " | ".join(f"{figure:.{table.decimals}f}" for figure in figures)
        lines.append(f"| {case} | {cells} | {ratios[-1]:.2f} |")
    mean = statistics.geometric_mean(ratios)
    lines.append(f"| Geometric mean |{' |' * len(table.columns)} **{mean:.2f}** |\n")
    return "\n".join(lines)


def plot(tables: list[Table], caption: str, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(
        len(tables), squeeze=False, figsize=(10, 3.6 * len(tables)), layout="constrained"
    )
    for table, axis in zip(tables, axes[:, 0], strict=True):
        width = 0.8 / len(table.columns)
        for index, column in enumerate(table.columns):
            positions = [row - 0.4 + (index + 0.5) * width for row in range(len(table.rows))]
            axis.bar(positions, [row[index] for row in table.rows.values()], width, label=column)
        labels = [case.replace(", ", "\n") for case in table.rows]
        axis.set_xticks(range(len(labels)), labels, fontsize=7)
        axis.set(title=table.title, ylabel=table.unit)
        axis.legend(loc="upper left", ncols=len(table.columns), fontsize=8)
        axis.margins(x=0.01, y=0.15)
    figure.suptitle(caption, fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--plot", type=Path, help="draw the first two suites (needs matplotlib)")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}: choose from {', '.join(SUITES)}")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of torch")

    caption = setup()
    print(caption, end="\n\n")
    tables = []
    for name in arguments.suites or SUITES:
        tables.append(SUITES[name]())
        print(markdown(tables[-1]), flush=True)
    if arguments.json:
        report = {"setup": caption, "tables": [table._asdict() for table in tables]}
        arguments.json.write_text(json.dumps(report, indent=1))
    if arguments.plot:
        plot(tables[:2], caption, arguments.plot)


if __name__ == "__main__":
    main()
