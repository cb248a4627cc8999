"""Run a workflow's Linux jobs on this machine with act, and its artifact and cache servers."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ruamel.yaml import YAML

from helpers import actions

SLUG, TOKEN = "owner/demo", "a-token-for-the-fake"
OUR_RUNNER = "ours"


def read_workflow(path):
    return YAML(typ="safe").load(path)


@dataclass
class Run:
    """One attempt of one."""

    folder: Path
    trigger: tuple  # the workflow, the event, the tag and the payload
    number: int
    attempt: int = 1
    kept: dict = field(default_factory=dict)  # by a job's id, its cells that passed earlier
    results: dict = field(default_factory=dict)  # by the name of each job that ran, in order
    cells: dict = field(default_factory=dict)  # by that name, its job's id and `matrix.name`
    logs: dict = field(default_factory=dict)  # by that name
    said: str = ""

    @property
    def store(self):
        return self.folder.parent / "artifact-server" / str(self.number)

    @property
    def failures(self):
        return {name for name, result in self.results.items() if result == "failure"}

    @cached_property
    def artifacts(self):
        """A folder for each, as they are when this is first asked."""
        (folder := self.folder / "artifacts").mkdir()
        for archive in self.store.glob("*/*.zip"):
            shutil.unpack_archive(archive, folder / archive.parent.name)
        return folder

    def read_log(self):
        failed = set()
        for line in (self.folder / "log").read_text().splitlines():
            entry = json.loads(line) if line.startswith('{"') else {"msg": line}
            # act puts the workflow's name before a job's, and a number after a matrix's.
            name = re.sub(r".*/|-\d+$", "", entry.get("job", "").strip())
            cell = entry.get("jobID"), (entry.get("matrix") or {}).get("name", "")
            text = entry["msg"].rstrip("\n") + "\n"
            self.said += text
            self.logs[name] = self.logs.get(name, "") + text
            # act's own result is of all the cells so far, and hides a step that may fail.
            failed |= {name} if entry.get("stepResult") == "failure" else set()
            is_kept = cell[1] in self.kept.get(cell[0], ())
            if entry.get("jobResult") in ("success", "failure") and not is_kept:
                self.results[name] = "failure" if name in failed else "success"
                self.cells[name] = cell


@dataclass
class Actions:
    """GitHub Actions for one repository. `github` is the fake of its API and Pages."""

    act: Path
    repository: Path
    scratch: Path
    github: object = None
    secrets: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    programs: dict = field(default_factory=dict)  # shell scripts, in place of those on PATH
    # act gives every cell of a matrix the runner of whichever starts first, so leave others out.
    systems: tuple = ("linux-x86_64",)
    runs: list = field(default_factory=list)

    def push(self, workflow, tag=None):
        return self.start(workflow, "push", tag)

    def dispatch(self, workflow, **inputs):
        """On the default branch."""
        known = read_workflow(self.repository / workflow)["on"]["workflow_dispatch"]["inputs"]
        assert inputs.keys() <= known.keys()
        return self.start(workflow, "workflow_dispatch", inputs=inputs)

    def start(self, workflow, event, tag=None, **payload):
        number = len(self.runs) + 1
        return self._run(Run(self.scratch / str(number), (workflow, event, tag, payload), number))

    def rerun_failed_jobs(self, run):
        """And those that need them. act cannot keep a job's outputs, so the plan is made again."""
        jobs = {}
        for path in self.repository.glob(".github/workflows/*.yml"):
            jobs |= {k: job for k, job in read_workflow(path)["jobs"].items() if "steps" in job}
        failed = {run.cells[name][0] for name in run.results if run.results[name] == "failure"}

        def follows_a_failure(job):
            needs = jobs[job].get("needs", [])
            needs = [needs] if isinstance(needs, str) else needs
            return any(each in failed or follows_a_failure(each) for each in needs)

        kept = {job: [*cells] for job, cells in run.kept.items()}
        for name, (job, cell) in run.cells.items():
            if run.results[name] == "success":
                kept.setdefault(job, []).append(cell)
        kept = {j: kept[j] for j in kept if not (follows_a_failure(j) or "outputs" in jobs[j])}
        folder = self.scratch / f"{run.number}.{run.attempt + 1}"
        return self._run(Run(folder, run.trigger, run.number, run.attempt + 1, kept))

    def _run(self, run):
        self.runs.append(run)
        command, env = self._prepared(run)
        with (
            (run.folder / "log").open("w") as log,
            ThreadPoolExecutor() as others,
            subprocess.Popen(command, cwd=run.folder, env=env, stdout=log, stderr=log) as act,
        ):
            while act.poll() is None:
                self._serve(run, others)
                time.sleep(0.05)
        run.read_log()
        print(run.said)
        return run

    def _serve(self, run, others):
        """Do what GitHub does while a run goes on."""
        while self.github and self.github.dispatches:
            asked = self.github.dispatches.pop(0)
            assert asked["ref"] == self._git("branch", "--show-current")
            workflow = f".github/workflows/{asked['workflow']}"
            others.submit(self.dispatch, workflow, **asked["inputs"])
        if (request := run.folder / "deployment").exists():
            self.github.deploy_pages(*json.loads(request.read_text()))
            request.unlink()

    def _prepared(self, run):
        workflow, event, tag, payload = run.trigger
        branch = self._git("branch", "--show-current")
        ref = f"refs/tags/{tag}" if tag else f"refs/heads/{branch}"
        shutil.copytree(self.repository / ".github", run.folder / ".github")
        run.store.mkdir(parents=True, exist_ok=True)
        used = set()
        for path in run.folder.glob(".github/workflows/*.yml"):
            path.write_text(text := json.dumps(_for_act(read_workflow(path), run.kept)))
            used.update(re.findall(r'"uses": "(actions/[^"]+)', text))
        programs = run.folder / "programs"
        programs.mkdir()
        for name, script in {"sudo": "exit 1", "pipx": "exit 1", **self.programs}.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        about = {"ref": ref, "repository": {"default_branch": branch, "private": False}}
        (run.folder / "event.json").write_text(json.dumps(payload | about))
        told = {
            "SHA_REF": self._git("rev-parse", f"{ref}^{{commit}}"),
            "GITHUB_REF": ref,
            "GITHUB_REPOSITORY": SLUG,
            "GITHUB_RUN_ID": run.number,
            "GITHUB_RUN_ATTEMPT": run.attempt,
            "GITHUB_WORKFLOW_REF": f"{SLUG}/{workflow}@{ref}",
            "FAKE_RUN": run.folder,
            "FAKE_REPOSITORY": self.repository,
        }
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [self.act, event, "--workflows", workflow, "--eventpath", "event.json", "--json"]
        # Unless they are told, both servers listen on the machine's outer address.
        command += ["--artifact-server-addr=127.0.0.1", "--cache-server-addr=127.0.0.1"]
        command += [f"--artifact-server-port={port}", f"--artifact-server-path={run.store.parent}"]
        command += [f"--cache-server-path={self.scratch / 'cache-server'}"]
        command += ["--action-offline-mode", "--no-skip-checkout"]
        command += ["--action-cache-path", run.folder / "machines", "--concurrent-jobs", "1"]
        runners = ("ubuntu-24.04", "windows-latest", "macos-latest", "macos-26-intel", OUR_RUNNER)
        command += [f"--platform={runner}=-self-hosted" for runner in runners]
        command += [f"--local-repository={a}={_write_action(a, run.folder)}" for a in used]
        command += [f"--matrix=system:{system}" for system in self.systems]
        secrets = {"GITHUB_TOKEN": TOKEN, **self.secrets}
        for flag, values in (("env", told), ("secret", secrets), ("var", self.variables)):
            command += [f"--{flag}={name}={value}" for name, value in values.items()]
        outer = ("GITHUB_", "ACTIONS_")
        env = {name: text for name, text in os.environ.items() if not name.startswith(outer)}
        env["PATH"] = os.pathsep.join([str(programs), sysconfig.get_path("scripts"), env["PATH"]])
        return command, env | {"ACT_DISABLE_VERSION_CHECK": "1"}

    def _git(self, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=self.repository, text=True).strip()


def _for_act(workflow, kept):
    """Say in other words what act, or a stand-in for an action, cannot do."""
    workflow = json.loads(json.dumps(workflow))  # so that no two jobs share a step
    if isinstance(concurrency := workflow.get("concurrency"), dict):
        concurrency.pop("queue", None)  # which matters only between runs
    for name, job in workflow["jobs"].items():
        steps = job.get("steps", [])
        if "strategy" in job:
            job["strategy"]["max-parallel"] = 1  # they share this machine's build folders
        for step in [*steps]:
            if step.get("uses", "").startswith("actions/cache@"):  # it saves when its job passes
                steps.append(step | {"uses": "actions/cache-save@v0"})
        for step in steps:
            if job.get("continue-on-error"):
                step["continue-on-error"] = True
            if name in kept:
                usual = step.get("if", "true").removeprefix("${{").removesuffix("}}")
                cells = f"fromJSON('{json.dumps(kept[name])}')"
                step["if"] = f"!contains({cells}, matrix.name || '') && ({usual})"
    return workflow


def _write_action(action, run):
    name = re.search("/(.*)@", action)[1]
    step = {"shell": "bash", "env": {"INPUTS": "${{ toJSON(inputs) }}"}, "run": "true"}
    if name in actions.STAND_INS:
        step["run"] = f'"{sys.executable}" -I -S "{actions.__file__}" {name}'
    document = {"name": name, "runs": {"using": "composite", "steps": [step]}}
    document["inputs"] = {key: {"default": ""} for key in actions.INPUTS}
    (folder := run / "actions" / name).mkdir(parents=True)
    (folder / "action.yml").write_text(json.dumps(document))
    return folder
