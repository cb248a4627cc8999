"""The manual, held to the code. test_tutorial.py runs the tutorial."""

import json
import re
import shlex
import tomllib

import jsonschema
import pytest
from ruamel.yaml import YAML

import make_reference
from helpers.pages import PAGES, anchors_of, blocks_of, prose_of
from helpers.projects import REPOSITORY, SAMPLES
from wheelmill._cli.app import COMMANDS, top_parser
from wheelmill._project.document import parse_document
from wheelmill._project.matrix import parse_matrix, schema_text
from wheelmill._project.pyproject import ADJUSTMENTS, Config
from wheelmill._wheel.record import CHECK_NAMES, COMPILE_CHECK, FINDING_CODES

REFERENCE = REPOSITORY / "docs/reference"
SMALLEST = "packages: .\ncuda: 12.8\ngpus: 9.0\n"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(REPOSITORY)))


def schema_complaints(text):
    validator = jsonschema.Draft7Validator(json.loads(schema_text()))
    return [error.message for error in validator.iter_errors(YAML(typ="safe").load(text))]


def test_the_generated_files_are_up_to_date():
    for path, text in make_reference.generated().items():
        assert path.read_text() == text, "run tools/dev/make_reference.py"


def test_every_check_and_adjustment_is_explained():
    assert {*CHECK_NAMES, COMPILE_CHECK} <= anchors_of(REFERENCE / "checks.md")
    codes = re.findall(r"(?m)^\| `([\w-]+/[\w-]+)` \|", prose_of(REFERENCE / "checks.md"))
    assert sorted(codes) == sorted(FINDING_CODES)
    rows = re.findall(r"^\| `([a-z-]+)` \|", prose_of(REFERENCE / "build.md"), re.MULTILINE)
    assert sorted(rows) == sorted(ADJUSTMENTS)


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]*)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.is_file(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_commands_that_are_shown_parse():
    shown = [
        line
        for page in PAGES
        for block in blocks_of(page)
        if block.language in ("sh", "console", "yaml")
        for line in re.findall(r"^(?:\$ |- run: )?wheelmill (.*)", block.text, re.MULTILINE)
    ]
    assert {line.split()[0] for line in shown} == set(COMMANDS)
    for line in shown:
        words = shlex.split(line, comments=True)
        top_parser(words[0]).parse_args(words)


def test_the_settings_that_are_shown_are_valid():
    blocks = [block for page in PAGES for block in blocks_of(page)]
    matrices = [b.text for b in blocks if b.language == "yaml" and "- run:" not in b.text]
    tables = [b.text for b in blocks if b.language == "toml" and "tool.wheelmill" in b.text]
    assert len(matrices) > 5 and len(tables) > 5
    for text in matrices:
        if "packages:" not in text:
            text += "packages: .\n"
        if not re.search("^cuda:", text, re.MULTILINE):
            text += "cuda: 12.8\ngpus: 9.0\n"
        parse_matrix(parse_document(text.encode(), REPOSITORY / "shown.yaml"))
        assert schema_complaints(text) == []
    for text in tables:
        script = '\n[tool.wheelmill.triton]\nscript = "a.py"' * ("triton.configs" in text)
        Config.model_validate(tomllib.loads(text + script))


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_ends_with_an_example(command, capsys):
    with pytest.raises(SystemExit):
        top_parser(command).parse_args([command, "--help"] if command else ["--help"])
    title, example = capsys.readouterr().out.splitlines()[-2:]
    program, *words = shlex.split(example)
    assert (title, program, words[0]) == ("example:", "wheelmill", command or "build")
    top_parser(words[0]).parse_args(words)


def test_the_schema_takes_real_matrices():
    jsonschema.Draft7Validator.check_schema(json.loads(schema_text()))
    folders = [REPOSITORY, REPOSITORY / "examples/farm"]
    folders += SAMPLES.parent.glob("released/*/repository")
    for folder in (*folders, SAMPLES / "tiny", SAMPLES / "sprout"):
        assert schema_complaints((folder / "matrix.yaml").read_text()) == []


@pytest.mark.parametrize(
    "lines",
    [
        "platforms: linux-x86_64, linux-aarch64",
        "platforms: [linux-x86_64]",
        "tests: {python: 3.10}",
        "exclude:",
        "release: {github: draft, index: site, repository: testpypi, gpu-evidence: [9.0]}",
    ],
)
def test_the_schema_takes_the_short_forms_that_wheelmill_does(lines):
    parse_matrix(parse_document((SMALLEST + lines).encode(), REPOSITORY / "short.yaml"))
    assert schema_complaints(SMALLEST + lines) == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("packages: .\ngpus: 8.0", "'cuda' is a required property"),
        (SMALLEST + "platform: linux-x86_64", "'platform' was unexpected"),
        (SMALLEST + "engine: docker", "'docker' is not one of"),
        (SMALLEST + "tests: [{pyton: 3.12}]", "'pyton' was unexpected"),
        (SMALLEST + "release: {index: {files: there}}", "'there' is not one of"),
        (SMALLEST.replace(" .", " [{path: ., waivers: {why: x}}]", 1), "'why' was unexpected"),
    ],
)
def test_the_schema_finds_mistakes(text, complaint):
    assert complaint in " ".join(schema_complaints(text))


def test_the_schema_is_written_over_nothing_but_an_earlier_one(cli, tmp_path):
    assert cli("schema", tmp_path)[0] == 0
    written = tmp_path / "matrix.schema.json"
    written.write_text(schema_text().replace("Default", "Once"))
    assert cli("schema", written)[0] == 0
    assert written.read_text() == schema_text()
    (matrix := tmp_path / "matrix.yaml").write_text(SMALLEST)
    assert cli("schema", matrix)[0] == 2
    assert matrix.read_text() == SMALLEST
