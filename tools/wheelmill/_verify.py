"""Hold wheels to what their caller, their matrix and their own records promise."""

import re
from dataclasses import replace
from pathlib import Path

from wheelmill._base.calls import Redacting, Reporter, Words, as_text, public
from wheelmill._base.errors import InputError
from wheelmill._base.files import AnyPath
from wheelmill._base.units import parse_size
from wheelmill._gate.judge import Verdict, Verification, gathered, judge
from wheelmill._gate.terms import Promise
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._wheel.read import read_subject, wheels_in
from wheelmill._wheel.readers.members import printable


@public
def verify(
    *wheels: AnyPath,
    gpus: Words | None = None,
    cuda: str | None = None,
    driver: str | None = None,
    max_size: str | None = None,
    matrix: AnyPath | None = None,
    source: AnyPath | None = None,
    config: AnyPath | None = None,
    reporter: Reporter | None = None,
) -> Verification:
    """Check the claims of wheels against their bytes. A fault is a finding, and raises nothing."""
    if not wheels:
        raise InputError("no-wheels", "Name a wheel, or a folder of wheels.")
    if driver is not None and not re.fullmatch(r"[0-9]{3}(\.[0-9]+)*", driver):
        raise InputError("bad-version", f"'{driver}' is not a driver version. Write one like 535.")
    if source and not Path(source).is_dir():
        message = f"--source {source} is not a folder. Name the project's folder."
        raise InputError("not-a-project", message)
    if source and not config and Path(source, "pyproject.toml").is_file():
        config = Path(source, "pyproject.toml")
    asked = replace(
        Promise.in_file(config),
        targets=None if gpus is None else parse_targets(as_text(gpus)),
        cuda=None if cuda is None else Cuda.parse(cuda),
        size_budget=None if max_size is None else parse_size(max_size),
        source=Path(source) if source else None,
        driver=None if driver is None else int(driver[:3]),
    )
    plan = None
    if matrix:
        from wheelmill._build.project import open_matrix  # late, as it is slow to import

        plan = open_matrix(Path(matrix), Redacting(reporter)).plan(needs_versions=False)
    verdicts: dict[str, tuple[Verdict, Path | None]] = {}
    for subject in (each for text in map(str, wheels) for each in wheels_in(text) or [text]):
        facts = read_subject(subject, ahead=True)
        promise = asked.filled_from(Promise.of(plan.variant_like(facts))) if plan else asked
        name = printable(subject) if facts.name in verdicts else facts.name
        verdicts[name] = judge(facts, promise), promise.source
    return gathered(verdicts)
