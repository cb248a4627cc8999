"""Run a workflow's own jobs and commands on this machine, with folders for GitHub's artifacts.

It knows as much of GitHub's syntax as our workflows use, and runs their Linux jobs.
"""

import json
import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML

from helpers.expressions import expand, holds
from helpers.github import SLUG, TOKEN
from helpers.projects import git
from wheelmill._base.environment import inherited_env

# What the machine has already, what only saves time, and what only GitHub itself can do.
_PASSED_OVER = ("Install nox", "setup-python", "cache", "attest")
_NEVER_RUN = ("sudo ", "pipx ")


def read_workflow(path):
    return YAML(typ="safe").load(path)


@dataclass
class Actions:
    """GitHub Actions for one repository. `github` is the stand-in for its API and Pages."""

    repository: Path
    scratch: Path
    github: object = None
    secrets: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    runs: list = field(default_factory=list)

    def push(self, workflow, tag=None):
        return self._start(workflow, "push", tag, {})

    def dispatch(self, workflow, **inputs):
        """On the default branch."""
        assert inputs.keys() <= self._read(workflow)["on"]["workflow_dispatch"]["inputs"].keys()
        return self._start(workflow, "workflow_dispatch", None, inputs)

    def context(self, workflow, event, tag=None):
        branch = git(self.repository, "branch", "--show-current").strip()
        ref = f"refs/tags/{tag}" if tag else f"refs/heads/{branch}"
        facts = {
            "event_name": event,
            "event.repository.default_branch": branch,
            "ref": ref,
            "ref_type": "tag" if tag else "branch",
            "repository": SLUG,
            "run_attempt": 1,
            "run_id": len(self.runs) + 1,
            "sha": git(self.repository, "rev-parse", f"{ref}^{{commit}}").strip(),
            "token": TOKEN,
            "workflow": self._read(workflow)["name"],
            "workflow_ref": f"{SLUG}/{workflow}@{ref}",
        }
        context = _named("github", facts) | {"runner.os": "Linux"}
        return context | _named("secrets", self.secrets) | _named("vars", self.variables)

    def start_dispatched(self):
        while self.github and self.github.dispatches:
            asked = self.github.dispatches.pop(0)
            assert asked["ref"] == git(self.repository, "branch", "--show-current").strip()
            self.dispatch(f".github/workflows/{asked['workflow']}", **asked["inputs"])

    def _read(self, workflow):
        return read_workflow(self.repository / workflow)

    def _start(self, workflow, event, tag, inputs):
        context = self.context(workflow, event, tag) | _named("inputs", inputs)
        run = Run(self, context, self.scratch / str(context["github.run_id"]))
        if "concurrency" in (document := self._read(workflow)):
            run.group = expand(document["concurrency"]["group"], context)
            waits_for = [r for r in self.runs if r.group == run.group and not r.results]
            assert not waits_for, "this run would wait for the one that waits for it"
        self.runs.append(run)
        run.results = run.run_jobs(document["jobs"])
        return run


@dataclass
class Run:
    actions: Actions
    context: dict
    folder: Path
    group: str = ""
    results: dict = field(default_factory=dict)  # of each job, once all have ended
    ran: list = field(default_factory=list)  # the names of the jobs, one for each machine

    @property
    def artifacts(self):
        return self.folder / "artifacts"

    def run_jobs(self, jobs):
        """A skipped job skips all that follow it, also beyond a called workflow and a success."""
        results, outputs, is_clean = {}, {}, {}
        for name, job in jobs.items():
            needs = job.get("needs", [])
            needs = [needs] if isinstance(needs, str) else needs
            context = dict(self.context)
            for need in needs:
                context |= {f"needs.{need}.result": results[need]}
                context |= _named(f"needs.{need}.outputs", outputs.get(need, {}))
            is_clean[name] = all(is_clean[need] for need in needs)
            if not holds(job.get("if"), context, is_clean[name]):
                inner = ["skipped"]
            elif "uses" in job:
                called = read_workflow(self.actions.repository / job["uses"])
                inner = list(self.run_jobs(called["jobs"]).values())
            else:
                inner, outputs[name] = self._run_matrix(name, job, context)
            results[name] = next(r for r in ("failure", "success", "skipped") if r in inner)
            is_clean[name] &= set(inner) == {"success"}
        return results

    def _run_matrix(self, name, job, context):
        include = job.get("strategy", {}).get("matrix", {}).get("include", "${{ '[{}]' }}")
        cells = json.loads(expand(include.replace("fromJSON", ""), context))
        results, outputs = [], {}
        for cell in (cell for cell in cells if cell.get("system", "linux").startswith("linux")):
            self.ran.append(f"{name} {cell.get('name', '')}".strip())
            machine = Machine(self, self.folder / self.ran[-1], context | _named("matrix", cell))
            results.append("success" if machine.run(job) else "failure")
            outputs = {k: expand(v, machine.context) for k, v in job.get("outputs", {}).items()}
        return results, outputs


class Machine:
    def __init__(self, run, folder, context):
        self._run, self._workspace, self._temp = run, folder / "workspace", folder / "temp"
        self.context = context | {"runner.temp": str(self._temp)}
        self._workspace.mkdir(parents=True)
        self._temp.mkdir()

    def run(self, job):
        env = {name: expand(text, self.context) for name, text in job.get("env", {}).items()}
        self.context |= _named("env", env) | {"failure": False}
        for step in job["steps"]:
            action = step.get("uses", "").split("@")[0].removeprefix("actions/")
            is_due = holds(step.get("if"), self.context, not self.context["failure"])
            if not is_due or (action or step["name"]) in _PASSED_OVER:
                continue
            if action:
                inputs = {k: expand(text, self.context) for k, text in step.get("with", {}).items()}
                outputs = getattr(self, action.replace("-", "_"))(inputs)
            else:
                outputs = self._command(step, env)
                self._run.actions.start_dispatched()
            self.context |= _named(f"steps.{step.get('id')}.outputs", outputs or {})
        return not self.context["failure"]

    def _command(self, step, job_env):
        assert not any(word in step["run"] for word in _NEVER_RUN)
        output = self._temp / "output"
        output.write_text("")
        env = inherited_env(without="(GITHUB_|GH_ENTER).*")
        for name in ("ref", "repository", "run_id", "workflow_ref"):
            env[f"GITHUB_{name.upper()}"] = str(self.context[f"github.{name}"])
        env |= job_env | {k: expand(text, self.context) for k, text in step.get("env", {}).items()}
        env |= {"GITHUB_OUTPUT": str(output), "RUNNER_TEMP": str(self._temp)}
        env["GH_ENTERPRISE_TOKEN"] = env.get("GH_TOKEN", "")  # the name for the stand-in's host
        env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env["PATH"]])
        command = ["bash", "-eo", "pipefail", "-c", step["run"]]
        if subprocess.run(command, cwd=self._workspace, env=env).returncode:
            self.context["failure"] = True
        return dict(line.split("=", 1) for line in output.read_text().splitlines())

    def checkout(self, inputs):
        git(self._workspace, "clone", self._run.actions.repository, ".")
        git(self._workspace, "checkout", "--detach", self.context["github.sha"])

    def upload_artifact(self, inputs):
        folder, *exclusions = inputs["path"].splitlines()
        if folder.startswith("~"):  # the logs of a failed job
            return
        skipped = [Path(pattern).name for pattern in exclusions]
        skipped += [] if inputs.get("include-hidden-files") == "true" else [".*"]
        ignore = shutil.ignore_patterns(*skipped)
        shutil.copytree(
            self._workspace / folder, self._run.artifacts / inputs["name"], ignore=ignore
        )

    upload_pages_artifact = upload_artifact

    def download_artifact(self, inputs):
        run = self._run.actions.runs[int(inputs["run-id"]) - 1] if "run-id" in inputs else self._run
        if "name" in inputs:
            shutil.copytree(run.artifacts / inputs["name"], self._workspace / inputs["path"])
        else:
            for artifact in run.artifacts.glob(inputs["pattern"]):
                shutil.copytree(artifact, self._workspace / inputs["path"] / artifact.name)

    def configure_pages(self, inputs):
        return {"base_url": self._run.actions.github.pages_url.removesuffix("/")}

    def deploy_pages(self, inputs):
        site = self._run.artifacts / inputs["artifact_name"]
        commit, ref_type = self.context["github.sha"], self.context["github.ref_type"]
        self._run.actions.github.deploy_pages(site, commit, ref_type)


def _named(prefix, values):
    return {f"{prefix}.{key}": value for key, value in values.items()}
