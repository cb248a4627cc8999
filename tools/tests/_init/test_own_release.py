"""A first matrix for projects that release already, each in a way that published ones do."""

import json
import random
import textwrap
from dataclasses import dataclass
from itertools import product

import pytest

from helpers.projects import commit_all, git
from helpers.verdicts import refused
from wheelmill._init.axes import Wishes
from wheelmill._init.first_matrix import FirstMatrix
from wheelmill._init.first_release import rival_notes
from wheelmill._init.workflows import GITHUB, PAGES, PYPI, publishing_workflows, read_workflows
from wheelmill._plan.plan import Plan, make_plan
from wheelmill._project.package import load_package
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import format_targets, parse_targets

FLOW = ".github/workflows/ship.yml"
PYPROJECT = '[project]\nname = "ops"\nversion = "1"\n'
WITH_TORCH = {"setup.py": 'import torch\nos.getenv("OPS_CPU_ONLY"), os.getenv("OPS_ABI")\n'}
# One job for each system, CUDA version and torch. A script for each CUDA version has its GPUs.
WIDE = WITH_TORCH | {
    FLOW: """\
        on: {release: {types: [published]}}
        jobs:
          wheels:
            runs-on: ${{ matrix.os }}
            strategy:
              matrix:
                os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
                python: ["3.9", "3.12"]
                torch: [2.8.0, 2.10.0]
                cuda: [cpu, cu118, cu128, cu130]
                exclude:
                  - {torch: 2.8.0, cuda: cu130}
                  - {os: ubuntu-24.04-arm, cuda: cu128}
            steps:
              - run: |
                  SHORT=`echo ${{ matrix.torch }} | cut -d. -f1-2 | sed "s/\\.//g"`
                  pip install torch==${{ matrix.torch }}+${{ matrix.cuda }}
                  sed -i "s/$VERSION/$VERSION+pt${SHORT}${{ matrix.cuda }}/" setup.py
              - if: matrix.cuda == 'cpu'
                run: OPS_CPU_ONLY=1 UNREAD=1 python setup.py bdist_wheel
              - if: ${{ !(matrix.cuda == 'cpu') && runner.os != 'macOS' }}
                run: |
                  source ci/${{ runner.os }}.sh ${{ matrix.cuda }}
                  python setup.py bdist_wheel
              - run: gh release upload "$TAG" dist/*
        """,
    "ci/Linux.sh": """\
        # export TORCH_CUDA_ARCH_LIST=5.0
        case $1 in
          cu11*|cu12*) export TORCH_CUDA_ARCH_LIST="7.0;8.0" ;;
          *)
            export TORCH_CUDA_ARCH_LIST="8.0;12.0+PTX"
            ;;
        esac
        """,
}
# Its setup.py fetches the wheel that a workflow, which another calls, has renamed.
GUESSING = {
    FLOW: """\
        on: {push: {tags: ["ops-v[0-9]+.*"]}, schedule: [{cron: "5 4 * * *"}]}
        jobs:
          wheels:
            strategy:
              matrix: {torch: [2.9.1], cuda: [12.9.1, 13.0.1], abi: ["TRUE", "FALSE"]}
            uses: ./.github/workflows/one.yml
            with:
              pytorch: ${{ matrix.torch }}
              ctk: ${{ matrix.cuda }}
              abi: ${{ matrix.abi }}
          sdist:
            steps: [{run: python -m build --sdist && twine upload dist/*}]
        """,
    ".github/workflows/one.yml": """\
        on: workflow_call
        jobs:
          wheel:
            runs-on: ubuntu-24.04
            steps:
              - uses: actions/setup-python@v6
                with: {python-version: "3.13"}
              - run: |
                  echo "MAJOR=$(echo ${{ inputs.ctk }} | awk -F . '{print $1}')" >> $GITHUB_ENV
              - env: {OPS_ABI: "${{ inputs.abi }}", TORCH: "${{ inputs.pytorch }}"}
                run: STATUS=$(bash copy/ci/wheel.sh | tail -n 1)
        """,
    "ci/wheel.sh": """\
        python setup.py bdist_wheel
        if [ -d dist ]; then
          label=cu${MAJOR}torch${TORCH%.*}
          name=$(ls dist | sed "s/-/+$label-/2")
        fi
        """,
    "setup.py": """\
        import torch, os, urllib.request
        GPUS = os.getenv("OPS_CUDA_ARCHS", "80;90;110"), os.getenv("OPS_ABI")
        class Ready(bdist_wheel):
            def run(self):
                name = f"ops-{VERSION}+cu{MAJOR}torch{SERIES}-{PYTHON}-linux_x86_64.whl"
                urllib.request.urlretrieve(BASE + name)
        """,
}
CIBUILDWHEEL = {
    "pyproject.toml": PYPROJECT
    + textwrap.dedent("""\
        requires-python = ">=3.11"
        [tool.cibuildwheel]
        skip = ["cp31{2,4}-*", "*musllinux*"]
        environment = {NOT_ON_LINUX = "1"}
        test-requires = ["pytest", "numpy >= 2"]
        config-settings = {"setup-args" = ["-Da=1", "-Db=2"]}
        [tool.cibuildwheel.linux]
        archs = ["x86_64", "aarch64", "s390x"]
        manylinux-x86_64-image = "quay.io/pypa/manylinux_2_34_x86_64"
        before-all = "dnf install -y zlib-devel"
        environment = '''PATH=/cuda:$PATH HERE=$(pwd) SAY='a: "b" #c'
            CMAKE_ARGS="-DOPS_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=80-real;90"'''
        """)
}


@dataclass
class Started:
    text: str
    notes: str
    plan: Plan

    def gpus(self):
        return {str(v.cuda): format_targets(v.targets) for v in self.plan.variants if v.cuda}

    def names(self):
        return sorted(variant.wheel.removesuffix(".whl") for variant in self.plan.variants)

    def env(self):
        return {str(v.cuda): v.package.declared.env for v in self.plan.variants}


@pytest.fixture
def start(tmp_path):
    def run(files, path=".", **wishes):
        for name, text in ({f"{path}/pyproject.toml": PYPROJECT} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        workflows, notes = read_workflows(tmp_path)
        package = load_package(tmp_path / path)
        first = FirstMatrix(tmp_path, package, workflows, Wishes(**wishes), toolbox=None)
        notes += [*first.notes, *rival_notes(workflows, first.matrix.spec.release, "ours")]
        return Started(first.text, "\n".join(notes), make_plan(first.matrix))

    return run


def job(steps="[{run: pip wheel .}]", matrix="{cuda: [12.8]}", on="push", more=""):
    return f"on: {on}\njobs:\n  a:\n    strategy: {{matrix: {matrix}}}\n    steps: {steps}\n{more}"


def test_the_plan_is_the_workflows_matrix(start):
    started = start(WIDE)
    x86, arm = "cp312-cp312-manylinux_2_28_x86_64", "cp312-cp312-manylinux_2_28_aarch64"
    assert started.names() == sorted(
        [f"ops-1+{label}-{x86}" for label in ("pt28cu128", "pt210cu128")]
        + [f"ops-1+{x}-{tag}" for x in ("pt28cpu", "pt210cpu", "pt210cu130") for tag in (x86, arm)]
        + [f"ops-1+{label}-cp312-cp312-macosx_11_0_arm64" for label in ("pt28cpu", "pt210cpu")]
    )
    assert started.gpus() == {"12.8": "7.0;8.0", "13.0": "8.0;12.0+PTX"}
    assert started.env() == {"None": {"OPS_CPU_ONLY": "1"}, "12.8": {}, "13.0": {}}
    assert f"cuda: [cpu, 12.8, 13.0]  # from {FLOW}:10\n" in started.text
    assert "gpus: [7.0, 8.0]  # from ci/Linux.sh:3\n" in started.text
    assert f'label: "pt{{torch.short}}{{cuda.label}}"  # from {FLOW}:18\n' in started.text
    assert started.plan.matrix.spec.release.repository is None
    for left_out in ("CUDA 11.8", "Python 3.9", "[tool.cibuildwheel.macos]"):
        assert left_out in started.notes


@pytest.mark.parametrize(
    ("runner", "archs", "files", "macs"),
    [
        ("macos-latest", "auto", {}, ["macos-arm64"]),
        ("macos-15-intel", "auto", {}, ["macos-x86_64"]),
        ("macos-15-xlarge", "arm64 x86_64", {}, ["macos-arm64", "macos-x86_64"]),
        ("macos-15-large", "auto", WITH_TORCH, []),
        ("macos-latest", "universal2", {}, []),
        ("macos-latest", "auto", {"cibuildwheel.toml": "[tool.cibuildwheel]\nodd = 1"}, []),
    ],
)
def test_a_job_for_macos_adds_its_platforms(start, runner, archs, files, macs):
    step = f"{{run: cibuildwheel, env: {{CIBW_ARCHS_MACOS: {archs}}}}}"
    more = f"  mac: {{runs-on: {runner}, steps: [{step}]}}\n"
    started = start(files | {FLOW: job(matrix="{cuda: [12.8], torch: [2.10.0]}", more=more)})
    assert list(map(str, started.plan.matrix.spec.platforms)) == ["linux-x86_64", *macs]
    assert ("release.extra-wheels" in started.notes) == (not macs)


@pytest.mark.parametrize(
    ("wishes", "labels", "gpus"),
    [
        ({"cuda": Cuda(13, 0)}, {"pt210cu130"}, {"13.0": "8.0;12.0+PTX"}),
        ({"cuda": Cuda(12, 9)}, {"pt28cu129", "pt210cu129"}, {"12.9": "7.0;8.0"}),
        ({"torch": "2.8.0"}, {"pt28cpu", "pt28cu128"}, {"12.8": "7.0;8.0"}),
        (
            {"targets": parse_targets("6.1")},
            {"pt28cpu", "pt210cpu", "pt28cu128", "pt210cu128"},
            {"12.8": "6.1"},
        ),
    ],
)
def test_flags_win(start, wishes, labels, gpus):
    started = start(WIDE, **wishes)
    assert {variant.spelled_label.text for variant in started.plan.variants} == labels
    assert started.gpus() == gpus
    assert "# from --" in started.text


def test_gpus_that_none_of_the_projects_toolkits_builds_are_refused(start):
    with refused("unsupported-gpu"):
        start(WIDE, targets=parse_targets("10.3;5.0"))


def test_a_called_workflow_and_its_script_are_followed(start):
    started = start(GUESSING)
    tag = "cp313-cp313-manylinux_2_28_x86_64"
    assert started.names() == [f"ops-1+cu12torch2.9-{tag}", f"ops-1+cu13torch2.9-{tag}"]
    assert started.gpus() == {"12.9": "8.0;9.0", "13.0": "8.0;9.0;11.0"}
    assert started.env()["13.0"] == {"OPS_CUDA_ARCHS": "{gpus.numbers}"}
    release = started.plan.matrix.spec.release
    assert (release.tag, release.nightly.schedule) == ("ops-v{version}", "5 4 * * *")
    assert "CUDA 12.9 cannot build all of these GPUs" in started.notes
    assert "OPS_ABI is not carried over" in started.notes


def test_pypi_gets_no_wheel_that_pins_a_torch(start):
    started = start(GUESSING)
    assert started.plan.matrix.spec.release.repository.url == "pypi"
    assert all(variant.spelled_label.text for variant in started.plan.variants)
    assert "--no-build-isolation" in started.text


@pytest.mark.parametrize("is_same_workflow", [True, False])
def test_pypi_gets_a_cuda_wheel_only_if_it_did(start, is_same_workflow):
    upload = "  b: {steps: [{uses: pypa/gh-action-pypi-publish@v1}]}\n"
    files = {FLOW: job(more=upload)}
    if not is_same_workflow:
        files = {FLOW: job(), ".github/workflows/sdist.yml": f"on: push\njobs:\n{upload}"}
    assert bool(start(files).plan.matrix.spec.default) == is_same_workflow


def test_a_guessed_name_is_pointed_out(start):
    (note,) = (line for line in start(GUESSING).notes.splitlines() if "guesses" in line)
    assert note.startswith("setup.py:5: ")
    assert "linux_x86_64.whl" in note
    assert "+cu12torch2.9-cp313-cp313-manylinux_2_28_x86_64.whl" in note


@pytest.mark.parametrize(("hook", "is_noted"), [("build_wheel", True), ("get_headers", False)])
def test_a_backend_may_guess_too_but_a_dependency_is_no_guess(start, hook, is_noted):
    system = '[build-system]\nrequires = []\nbuild-backend = "ready"\nbackend-path = ["tools"]'
    code = f'def {hook}(to):\n    urlretrieve("{{}}-{{}}-any.whl".format(name, version))\n'
    started = start({"pyproject.toml": PYPROJECT + system, "tools/ready.py": code})
    assert ("tools/ready.py:2: " in started.notes) == is_noted


def test_cibuildwheels_settings_need_no_workflow(start):
    started = start(CIBUILDWHEEL)
    spec = started.plan.matrix.spec
    (entry,) = spec.packages
    assert entry.python == ("3.11", "3.13")
    assert (list(map(str, spec.platforms)), spec.glibc) == (
        ["linux-x86_64", "linux-aarch64"],
        "2.34",
    )
    assert entry.env == {
        "CMAKE_ARGS": "-DOPS_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES={gpus.cmake}",
        "SAY": 'a: "b" #c',
    }
    assert entry.config_settings == {"setup-args": ("-Da=1", "-Db=2")}
    assert entry.test.requires == ("pytest", "numpy >= 2")
    assert started.gpus() == {"12.8": "8.0;9.0+PTX"}
    for said in ("pyproject.toml:13: cibuildwheel's before-all", "HERE is not", "linux-s390x"):
        assert said in started.notes


def test_cibuildwheels_variables_win_over_its_file(start):
    env = (
        "{CIBW_BUILD: 'cp313*', CIBW_ARCHS_LINUX: auto64, CIBW_ENVIRONMENT: 'V=${{ matrix.cuda }}'}"
    )
    flow = job(f"[{{uses: pypa/cibuildwheel@v4, env: {env}}}]", "{cuda: [12.6.3, 13.0.1]}")
    started = start(CIBUILDWHEEL | {FLOW: flow})
    assert started.plan.matrix.spec.packages[0].python == ("3.13",)
    assert started.env() == {"12.6": {"V": "{cuda}"}, "13.0": {"V": "{cuda}"}}
    assert {str(variant.platform) for variant in started.plan.variants} == {"linux-x86_64"}
    assert started.gpus() == {
        "12.6": "8.0;8.6;8.9;9.0+PTX",
        "13.0": "8.0;8.6;8.9;9.0;10.0;12.0+PTX",
    }
    assert "names no GPUs" in started.notes


@pytest.mark.parametrize(
    ("name", "text", "gpus"),
    [
        ("setup.py", 'os.environ["TORCH_CUDA_ARCH_LIST"] = "7.5 8.6+PTX"', "7.5;8.6+PTX"),
        ("setup.py", 'ARCHS = [\n"80",\n"90a"]\nHIP_ARCHS = "90"', "8.0;9.0a"),
        (
            "setup.py",
            '"arch=compute_75,code=sm_75"\n# arch=compute_80,code=sm_80\n'
            '"-gencode=arch=compute_90,code=[sm_90,compute_90]"',
            "7.5;9.0+PTX",
        ),
        ("CMakeLists.txt", "set(CMAKE_CUDA_ARCHITECTURES 75-real 90)", "7.5;9.0+PTX"),
        (
            "cmake/gpu.cmake",
            'set_target_properties(a PROPERTIES CUDA_ARCHITECTURES "80-real")',
            "8.0",
        ),
        ("third_party/a/CMakeLists.txt", "set(CMAKE_CUDA_ARCHITECTURES 75)", None),
        ("CMakeLists.txt", "set(CMAKE_CUDA_ARCHITECTURES native)\nset(ARCH 64)", None),
    ],
)
def test_gpus_of_build_scripts(start, name, text, gpus):
    pyproject = f'{PYPROJECT}[build-system]\nrequires = ["cmake"]'
    started = start({name: text, "pyproject.toml": pyproject})
    assert started.gpus() == {"12.8": gpus or "8.0;8.6;8.9;9.0;10.0;12.0+PTX"}


def test_a_project_with_no_workflows_has_its_scripts_and_tags_read(start, tmp_path):
    (tmp_path / "release.sh").write_text(
        'if new; then\n TORCH_CUDA_ARCH_LIST="10.3"\nelse\n TORCH_CUDA_ARCH_LIST="8.6"\nfi\n'
    )
    git(tmp_path, "init")
    commit_all(tmp_path)
    for tag in ("0.9.1", "0.9.1-cu121", "latest"):
        git(tmp_path, "tag", tag)
    started = start({})
    assert (started.gpus(), started.plan.matrix.spec.release.tag) == ({"12.8": "8.6"}, "{version}")
    assert "cannot tell which GPU list holds" in started.notes


def test_include_follows_githubs_rules(start):
    matrix = (
        "{t: [{cuda: 12.6}, {cuda: 12.8}], include: "
        "[{py: 3.12}, {t: {cuda: 12.8}, py: 3.13}, {t: {cuda: 13.0}, py: 3.14}]}"
    )
    variants = start({FLOW: job(matrix=matrix)}).plan.variants
    pairs = {(str(variant.cuda), variant.python) for variant in variants}
    assert pairs == {("12.6", "3.12"), ("12.8", "3.13"), ("13.0", "3.14")}


def test_a_computed_matrix_is_a_guess_and_said_to_be(start):
    lister = """  b: {steps: [{run: 'echo m={"cuda":["12.6","13.0"]} >> $GITHUB_OUTPUT'}]}\n"""
    flow = job(matrix='"${{ fromJSON(needs.b.outputs.m) }}"', more=f"    needs: b\n{lister}")
    started = start({FLOW: flow.replace("pip wheel .", '"V=${{ matrix.cuda }} pip wheel ."')})
    assert list(started.gpus()) == ["12.6", "13.0"]
    assert "A script computes this matrix" in started.notes


def test_jobs_that_compile_for_a_packing_job_count(start):
    packer = "  b: {needs: a, steps: [{run: python -m build -w}]}\n"
    steps = "[{run: 'cmake -DCOMPUTE_CAPABILITY=\"75;80\" .'}]"
    started = start({FLOW: job(steps, "{cuda: [12.6, 12.8]}", more=packer)})
    assert started.gpus() == {"12.6": "7.5;8.0", "12.8": "7.5;8.0"}
    assert "packs what other jobs built" in started.notes


def test_another_projects_job_is_left_out(start):
    other = job("[{run: pip wheel ., working-directory: other}]", "{cuda: [13.0]}")
    files = {FLOW: job("[{run: cd ours && pip wheel .}]", "{cuda: [12.6]}"), "other/setup.py": ""}
    assert list(start(files | {".github/workflows/o.yml": other}, "ours").gpus()) == ["12.6"]


def test_only_too_old_a_cuda_leaves_the_usual_one(start):
    started = start({FLOW: job(matrix="{cuda: [11.8], python: [3.12]}")})
    assert {(str(v.cuda), v.python) for v in started.plan.variants} == {("12.8", "3.12")}
    assert "CUDA 11.8 are left out" in started.notes


@pytest.mark.parametrize(
    ("flow", "comment"),
    [
        (job('[{run: "pip wheel .; echo 1+cu12 > VERSION"}]', "{cuda: [12.6, 12.8]}"), "label"),
        (job("[{run: pip wheel . && uv publish}]", on="{schedule: [{cron: daily}]}"), "nightly"),
    ],
)
def test_a_line_that_the_plan_refuses_becomes_a_comment(start, flow, comment):
    started = start({FLOW: flow})
    assert f"In the matrix, `{comment}: " in started.notes


def test_torches_of_a_package_that_seems_to_need_none_are_noted(start):
    started = start({FLOW: job(matrix="{torch: [2.9.1, 2.10.0]}")})
    assert "torch-abi" in started.notes


def test_a_label_that_cannot_be_followed_is_noted(start):
    started = start({FLOW: job("[{run: V=$VERSION+$(./label) pip wheel .}]")})
    assert started.plan.matrix.spec.label is None
    assert "label, which init cannot follow" in started.notes


def test_a_workflow_that_publishes_only_if_asked_counts(start, tmp_path):
    on = "{workflow_dispatch: {inputs: {upload: {default: 'no'}}}}"
    start({FLOW: job("[{if: inputs.upload == 'yes', run: uv publish}]", on=on)})
    assert [list(each.places) for each in publishing_workflows(tmp_path)] == [[PYPI]]


def test_the_toolkit_that_cibuildwheel_installs_is_found(start):
    tool = '[tool.cibuildwheel]\nbefore-all = "bash {project}/ci/cuda.sh"'
    script = "dnf install cuda-nvcc-12-6\nexport CUDAARCHS=86-real"
    assert start({"cibuildwheel.toml": tool, "ci/cuda.sh": script}).gpus() == {"12.6": "8.6"}


@pytest.mark.parametrize("seed", range(6))
def test_exclusions_leave_exactly_the_workflows_wheels(start, seed):
    axes = (("ubuntu", "windows"), ("cpu", "12.6", "12.8"), ("3.12", "3.13"), ("2.9.1", "2.10.0"))
    cells = set(random.Random(seed).sample(list(product(*axes)), 4 + 3 * seed))
    include = [dict(zip(("os", "cuda", "py", "torch"), cell, strict=True)) for cell in cells]
    flow = job(matrix=json.dumps({"include": include}), more="    runs-on: ${{ matrix.os }}")
    variants = start(WITH_TORCH | {FLOW: flow}, targets=parse_targets("8.0")).plan.variants
    assert cells == {
        ("ubuntu" if v.platform.is_linux else "windows", str(v.cuda or "cpu"), v.python, v.torch)
        for v in variants
    }


def test_a_triton_package_gets_a_torch_and_neither_ptx_nor_windows(start):
    steps = "[{run: TORCH_CUDA_ARCH_LIST=9.0+PTX pip wheel .}]"
    flow = job(
        steps, "{os: [ubuntu, windows], torch: [2.10.0]}", more="    runs-on: ${{ matrix.os }}"
    )
    pyproject = f'{PYPROJECT}[tool.wheelmill.triton]\nscript = "warm.py"'
    started = start({FLOW: flow, "pyproject.toml": pyproject, "warm.py": ""})
    assert (started.gpus(), started.plan.matrix.spec.torch.build) == ({"12.8": "9.0"}, "2.10.0")
    assert "Linux only" in started.notes


def test_a_project_may_build_for_the_cpu_alone(start):
    variants = start({FLOW: job(matrix="{device: [cpu]}")}).plan.variants
    assert {variant.cuda for variant in variants} == {None}


def test_a_secret_is_not_carried_over(start):
    steps = '[{run: pip wheel ., env: {OPS_KEY: "${{ secrets.KEY }}"}}]'
    started = start({FLOW: job(steps), "setup.py": 'os.getenv("OPS_KEY")'})
    assert started.env() == {"12.8": {}}
    assert "OPS_KEY is not carried over" in started.notes


@pytest.mark.parametrize(
    ("on", "is_rival"),
    [
        ("push", True),
        ("{release: {types: [published]}}", True),
        ("{create: {tags: ['v*']}}", True),
        ("{push: {tags: ['v[0-9]+.[0-9]+.[0-9]+']}}", True),
        ("{push: {branches: [main]}}", False),
        ("{push: {tags: ['**', '!v*']}}", False),
        ("workflow_dispatch", False),
    ],
)
def test_a_workflow_that_publishes_on_the_same_tag_is_named(start, on, is_rival):
    notes = start({FLOW: job("[{run: pip wheel . && twine upload x}]", on=on)}).notes
    assert (f"{FLOW} publishes to PyPI" in notes) == is_rival


def test_a_pages_site_is_not_replaced(start, tmp_path):
    docs = "on: push\njobs: {a: {steps: [{uses: actions/deploy-pages@v4}]}}"
    started = start(
        GUESSING | {".github/workflows/docs.yml": docs, ".github/workflows/t.yml": job()}
    )
    assert started.plan.matrix.spec.release.index is None
    assert "docs.yml:2: This deploys your GitHub Pages site" in started.notes
    places = {each.path: list(each.places) for each in publishing_workflows(tmp_path)}
    assert places == {".github/workflows/docs.yml": [PAGES], FLOW: [PYPI]}
    start(WIDE)
    assert list(publishing_workflows(tmp_path)[-1].places) == [GITHUB]


MANY = str(list(range(100)))


@pytest.mark.parametrize(
    "flow",
    [
        "jobs: [",
        "- a list",
        "a: 1\na: 2",
        "#" * 1_100_000,
        job(matrix=f"{{a: {MANY}, b: {MANY}, c: {MANY}}}"),
        "on: push\njobs: {a: {uses: ./.github/workflows/gone.yml}}",
    ],
    ids=["syntax", "list", "duplicate", "huge", "wide", "missing"],
)
def test_a_workflow_that_cannot_be_read_is_a_note(start, flow):
    started = start({FLOW: flow})
    assert f"{FLOW} cannot be read" in started.notes
    assert list(started.gpus()) == ["12.8"]


@pytest.mark.parametrize(
    "flow",
    [
        "on: {push: {tags: [{}, '', [a]]}, schedule: x}\njobs: {a: 1, b: [], c: {steps: x}}",
        job("[1, [], {run: [a], env: b, with: c, if: {}}, {uses: ./, run: ''}]", "{a: {}, b: []}"),
        job("[{run: 'pip wheel . \"; fi; esac; else; case; if; ${{ (( }} $(', if: '!!('}]"),
        job('[{run: "A=aa\\n' + "A=$A$A$A\\n" * 40 + 'bash loop.sh; pip wheel ."}]'),
        f"on: push\njobs: {{a: {{uses: ./{FLOW}}}}}",
    ],
    ids=["shapes", "steps", "shell", "growth", "itself"],
)
def test_an_odd_workflow_still_gives_a_plan(start, flow):
    assert list(start({FLOW: flow, "loop.sh": "bash loop.sh\n"}).gpus()) == ["12.8"]


@pytest.mark.usefixtures("symlinks")
def test_a_script_outside_the_repository_is_not_read(start, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "gpus.sh"
    outside.write_text("export TORCH_CUDA_ARCH_LIST=7.5\n")
    (tmp_path / "link.sh").symlink_to(outside)
    started = start({FLOW: job(f"[{{run: . {outside}; . link.sh; pip wheel .}}]")})
    assert "7.5" not in started.gpus()["12.8"]
