"""Our workflows under act, with a nox that builds nothing."""

import json
import re
import shutil
from functools import partial

import pytest

from helpers.projects import REPOSITORY, commit_all, git
from helpers.workflow import OUR_RUNNER, SLUG, Actions, read_workflow
from wheelmill._init.automation import RELEASE_WORKFLOW, render_repository_files
from wheelmill._project.release_section import ReleaseSection

slow = partial(pytest.param, marks=pytest.mark.integration)
OURS = ".github/workflows/release.yml"
BUILD = ".github/workflows/build.yml"
USUAL = {"cuda": "12.8", "system": "linux-x86_64", "runner": [], "timeout": 360}
USUAL |= {"time_limit": "330m", "session": "build-cu128"}
CELLS = [USUAL | {"name": "linux"}, USUAL | {"name": "win", "system": "windows-amd64"}]
TESTS = [c | {"name": f"on {c['name']}", "cell": c["name"], "pythons": []} for c in CELLS]
JOBS = {"shards": [], "builds": CELLS, "tests": TESTS, "notes": [], "error": None}
SHARDED = {
    "shards": [USUAL | {"name": f"linux.shard{n}of2", "shard": f"{n}/2"} for n in (1, 2)],
    "builds": [CELLS[0] | {"takes": "linux.shard*"}],
}
# It builds nothing, lists its calls, and fails where its words match the file `failing`.
# A build says which objects it finds, and leaves one that is named for its run and attempt.
NOX = """
printf '%s|' "$@" >> "$FAKE_RUN/calls"; echo >> "$FAKE_RUN/calls"
case "$*" in *--time-limit*)
  own=dist/.shards/cell/$(echo "${SHARD:-unfinished}" | sed s,/,-of-,)
  mkdir -p "$own" "$SCCACHE_DIR"
  echo found $(cd dist/.shards/cell; find * -type f | sort) $(ls "$SCCACHE_DIR").
  touch "$own/$GITHUB_RUN_ID.$GITHUB_RUN_ATTEMPT" "$SCCACHE_DIR/cached-$GITHUB_RUN_ID"
  [ -n "$SHARD" ] || echo '{"packages": {"demo": {"a.cu": 1}}}' > dist/.shards/compile-times.json
esac
case "$*" in $(cat "$FAKE_REPOSITORY/failing")) exit "${STATUS:-1}" ;; esac
mkdir -p dist/.evidence site && touch dist/.evidence/passed site/index.html
case "$*" in
  *plan*) cat "$FAKE_REPOSITORY/plan.json" ;;
  *--upload) printf 'site=site\\npages=true\\n' >> "$GITHUB_OUTPUT" ;;
esac"""


def write_plan(repository, sdists=("demo-1.tar.gz",), **jobs):
    plan = {"variants": [], "sdists": sdists, "jobs": JOBS | jobs}
    (repository / "plan.json").write_text(json.dumps(plan))


def found_by(run, job):
    return re.search(r"(?m)^found(.*)\.$", run.logs[job])[1].split()


@pytest.fixture
def actions(act, tmp_path):
    """Our workflows, in a repository with nothing else."""
    repository = tmp_path / "repository"
    shutil.copytree(REPOSITORY / ".github", repository / ".github")
    (repository / "failing").write_text("nothing")
    write_plan(repository)
    git(repository, "init")
    commit_all(repository)
    git(repository, "tag", "v1")
    programs = {"nox": NOX, "python": "", "gh": "", "pipx": ""}
    return Actions(act, repository, tmp_path / "runs", programs=programs)


@pytest.mark.parametrize(
    ("gpu_runner", "failing", "last"),
    [
        ("", None, ["collect", "publish", "have the index deployed"]),
        slow(OUR_RUNNER, None, ["test on a GPU", "collect", "publish", "have the index deployed"]),
        (OUR_RUNNER, "*--require-gpu*", ["test on a GPU", "collect"]),
        ("", "*build-pypi*", ["collect"]),
        slow("", "*--upload", ["collect", "publish"]),
    ],
)
def test_a_skipped_gpu_job_stops_no_release_and_a_failed_job_does(
    actions, gpu_runner, failing, last
):
    (actions.repository / "failing").write_text(failing or "nothing")
    actions.variables["GPU_RUNNER"] = gpu_runner
    ran = list((run := actions.push(OURS, "v1")).results)
    assert {*ran[:4]} == {"plan", "sdist and pure wheel", "build linux", "test on linux"}
    assert ran[4:] == last
    assert ("failure" in run.results.values()) == bool(failing)


@pytest.mark.parametrize(
    ("event", "inputs", "words"),
    [
        ("workflow_dispatch", {"tag": "v1; `x`"}, "--ref|v1; `x`|"),
        slow("schedule", {}, "--nightly|"),
    ],
)
def test_every_job_of_an_addition_or_a_nightly_is_told(actions, event, inputs, words):
    nightly = ReleaseSection.model_validate({"nightly": "17 3 * * *"})
    for name, text in render_repository_files(actions.repository, nightly).items():
        (actions.repository / name).write_text(text)
    run = actions.start(RELEASE_WORKFLOW, event, inputs=inputs)
    assert "failure" not in run.results.values()
    assert list(run.results)[-2:] == ["publish", "have the index deployed"]
    plan, *builds, test, rehearsal, upload, _ = (run.folder / "calls").read_text().splitlines()
    assert all(words in call for call in (plan, *builds, rehearsal, upload))
    assert len(builds) == 2 and all("|--missing|" in call for call in (plan, *builds))
    assert words in test or event == "schedule"


def test_a_farm_has_no_job_for_sdists(actions):
    write_plan(actions.repository, sdists=[])
    ran = actions.push(BUILD).results
    assert ran == dict.fromkeys(("plan", "build linux", "test on linux", "collect"), "success")


def test_a_release_that_lacks_no_file_is_still_completed(actions):
    write_plan(actions.repository, sdists=[], builds=[], tests=[])
    ran = actions.push(OURS, "v1").results
    assert ran == dict.fromkeys(
        ("plan", "collect", "publish", "have the index deployed"), "success"
    )


@pytest.mark.parametrize(
    ("event", "head", "own_jobs"),
    [slow("push", "", {"test on a GPU"}), ("pull_request", SLUG, set())],
)
def test_a_pull_request_never_gets_our_gpu(actions, event, head, own_jobs):
    actions.variables = {"GPU_RUNNER": OUR_RUNNER}
    run = actions.start(BUILD, event, pull_request={"head": {"repo": {"full_name": head}}})
    usual = {"plan", "sdist and pure wheel", "build linux", "test on linux", "collect"}
    assert run.results == dict.fromkeys(usual | own_jobs, "success")


@pytest.mark.parametrize(
    ("system", "own", "head", "is_hosted"),
    [
        ("windows-amd64", "", SLUG, True),
        ("windows-amd64", "absent", SLUG, False),
        ("windows-amd64", "absent", "them/demo", True),
        slow("macos-arm64", "absent", SLUG, True),
        slow("macos-x86_64", "absent", SLUG, True),
    ],
)
def test_windows_is_hosted_unless_a_runner_is_named_which_no_fork_gets(
    actions, system, own, head, is_hosted
):
    """act skips a job whose runner it lacks."""
    cell = USUAL | {"name": "it", "system": system, "platform": system}
    write_plan(actions.repository, sdists=[], tests=[], builds=[cell])
    actions.variables, actions.systems = {"WINDOWS_CUDA_RUNNER": own}, (system,)
    run = actions.start(BUILD, "pull_request", pull_request={"head": {"repo": {"full_name": head}}})
    assert ("`-P absent=" in run.said) != is_hosted
    assert (f"|--platform|{system}|" in (run.folder / "calls").read_text()) == is_hosted


@pytest.mark.parametrize(
    ("head", "is_ours"), [slow(SLUG, True), ("them/demo", False)], ids=("ours", "fork")
)
def test_a_fork_does_not_get_the_runner_that_its_matrix_names(actions, head, is_ours):
    """act skips a job whose runner it lacks."""
    named = {"runner": ["self-hosted", "absent"], "timeout": 1440, "time_limit": "1410m"}
    jobs = {key: [each[0] | named] for key, each in SHARDED.items()}
    write_plan(actions.repository, sdists=[], tests=[], **jobs)
    run = actions.start(BUILD, "pull_request", pull_request={"head": {"repo": {"full_name": head}}})
    on_hosted = run.results.keys() - {"plan", "collect"}
    assert on_hosted == (set() if is_ours else {"compile linux.shard1of2", "build linux"})
    assert ("`-P absent=" in run.said) == is_ours
    assert (run.folder / "calls").read_text().count("|330m|") == len(on_hosted)


@pytest.mark.parametrize(("label", "is_sampled"), [("bug", True), slow("all-wheels", False)])
def test_a_pull_request_is_sampled_and_the_plans_words_are_shown(actions, label, is_sampled):
    write_plan(actions.repository, notes=["It leaves out $(much)."], error="There are too many.")
    request = {"head": {"repo": {"full_name": SLUG}}, "labels": [{"name": label}]}
    run = actions.start(BUILD, "pull_request", pull_request=request)
    assert ("|--pull-request|" in (run.folder / "calls").read_text()) == is_sampled
    assert run.results["plan"] == "failure"
    assert "::notice::It leaves out $(much)." in run.said
    assert "::error::There are too many." in run.said


def test_a_job_that_is_run_again_goes_on_from_its_own_run(actions):
    write_plan(actions.repository, sdists=[], tests=[], **SHARDED)
    first, second, last = "compile linux.shard1of2", "compile linux.shard2of2", "build linux"
    # Only the first shard ends in time.
    actions.programs["nox"] = f'[ "$SHARD" = 1/2 ] && STATUS=0 || STATUS=3\n{NOX}'
    (actions.repository / "failing").write_text("*--time-limit 330m*")
    stopped = actions.push(OURS, "v1")
    assert stopped.failures == {second, last, "collect"}
    assert all("re-run failed jobs to go on" in stopped.logs[job] for job in (second, last))
    assert found_by(stopped, last) == ["1-of-2/1.1", "2-of-2/1.1"]

    # The shard fails again, which no longer matters.
    (actions.repository / "failing").write_text("*--shard*")
    again = actions.rerun_failed_jobs(stopped)
    assert first not in again.results and again.results[second] == "failure"
    assert found_by(again, second) == ["2-of-2/1.1"]
    assert found_by(again, last) == ["1-of-2/1.1", "2-of-2/1.1", "2-of-2/1.2", "unfinished/1.1"]
    assert again.results["publish"] == "success"
    held = {str(path.relative_to(again.artifacts)) for path in again.artifacts.glob("*/**/*")}
    assert not [name for name in held if ".shards" in name or "objects-linux/cell/1-of" in name]
    times = json.loads((again.artifacts / "compile-times/compile-times.json").read_text())
    assert times == {"packages": {"demo": {"a.cu": 1}}}


@pytest.mark.integration
def test_a_branch_keeps_its_cache_and_a_tag_trusts_no_other_run(actions):
    write_plan(actions.repository, sdists=[], tests=[])
    assert found_by(actions.push(BUILD), "build linux") == []
    git(actions.repository, "commit", "--allow-empty", "--message", "Go on")
    assert found_by(actions.push(BUILD), "build linux") == ["cached-1"]
    assert found_by(actions.push(BUILD, "v1"), "build linux") == []
    (actions.repository / "failing").write_text("*--time-limit*")
    assert found_by(addition := actions.dispatch(OURS, tag="v1"), "build linux") == []
    assert found_by(actions.rerun_failed_jobs(addition), "build linux") == ["unfinished/4.1"]


def test_tags_wait_in_one_queue_and_none_is_cancelled():
    release, build = (read_workflow(REPOSITORY / name)["concurrency"] for name in (OURS, BUILD))
    # GitHub keeps one waiting run without this, and refuses it beside cancel-in-progress.
    assert (release["queue"], release.get("cancel-in-progress")) == ("max", None)
    # A release waits for the run that deploys its index, so that one needs another queue.
    assert re.findall(r"'(\w+)'", release["group"])[-2:] == ["files", "index"]
    assert "github.ref " in build["group"]
