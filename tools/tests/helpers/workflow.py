"""Run a workflow's Linux jobs on this machine with act, which knows GitHub's syntax.

As a script, this file takes the place of each of GitHub's own actions, with folders for artifacts.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

SLUG, TOKEN = "owner/demo", "a-token-for-the-fake"
OUR_RUNNER = "ours"
_INPUTS = ("name", "path", "pattern", "run-id", "include-hidden-files", "artifact_name")


def read_workflow(path):
    from ruamel.yaml import YAML

    return YAML(typ="safe").load(path)


@dataclass
class Run:
    folder: Path
    results: dict = field(default_factory=dict)  # by the name of each job that ran, in order
    said: str = ""

    @property
    def artifacts(self):
        return self.folder / "artifacts"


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
        self.runs.append(run := Run(self.scratch / str(len(self.runs) + 1)))
        command, env = self._prepared(run, workflow, event, tag, payload)
        with (
            (run.folder / "log").open("w") as log,
            ThreadPoolExecutor() as others,
            subprocess.Popen(command, cwd=run.folder, env=env, stdout=log, stderr=log) as act,
        ):
            while act.poll() is None:
                self._serve(run, others)
                time.sleep(0.05)
        for line in (run.folder / "log").read_text().splitlines():
            entry = json.loads(line) if line.startswith('{"') else {"msg": line}
            run.said += entry["msg"].rstrip("\n") + "\n"
            if entry.get("jobResult") in ("success", "failure"):
                # act puts the workflow's name before a job's, and a number after a matrix's.
                name = re.sub(r".*/|-\d+$", "", entry["job"].strip())
                run.results[name] = entry["jobResult"]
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

    def _prepared(self, run, workflow, event, tag, payload):
        branch = self._git("branch", "--show-current")
        ref = f"refs/tags/{tag}" if tag else f"refs/heads/{branch}"
        shutil.copytree(self.repository / ".github", run.folder / ".github")
        actions = set()
        for path in run.folder.glob(".github/workflows/*.yml"):
            # act refuses this key, which matters only between runs.
            path.write_text(re.sub(r"(?m)^  queue: .*\n", "", path.read_text()))
            actions.update(re.findall(r"uses: (actions/\S+)", path.read_text()))
        programs = run.folder / "programs"
        programs.mkdir()
        for name, script in {"sudo": "exit 1", "pipx": "exit 1", **self.programs}.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        payload |= {"ref": ref, "repository": {"default_branch": branch, "private": False}}
        (run.folder / "event.json").write_text(json.dumps(payload))
        told = {
            "SHA_REF": self._git("rev-parse", f"{ref}^{{commit}}"),
            "GITHUB_REF": ref,
            "GITHUB_REPOSITORY": SLUG,
            "GITHUB_RUN_ID": run.folder.name,
            "GITHUB_WORKFLOW_REF": f"{SLUG}/{workflow}@{ref}",
            "FAKE_RUN": run.folder,
            "FAKE_REPOSITORY": self.repository,
        }
        command = [self.act, event, "--workflows", workflow, "--eventpath", "event.json", "--json"]
        command += ["--no-cache-server", "--action-offline-mode", "--no-skip-checkout"]
        command += ["--action-cache-path", run.folder / "machines", "--concurrent-jobs", "1"]
        runners = ("ubuntu-24.04", "windows-latest", OUR_RUNNER)
        command += [f"--platform={runner}=-self-hosted" for runner in runners]
        command += [f"--local-repository={a}={_write_action(a, run.folder)}" for a in actions]
        command += [f"--matrix=system:{system}" for system in self.systems]
        secrets = {"GITHUB_TOKEN": TOKEN, **self.secrets}
        for flag, values in (("env", told), ("secret", secrets), ("var", self.variables)):
            command += [f"--{flag}={name}={value}" for name, value in values.items()]
        env = {name: text for name, text in os.environ.items() if not name.startswith("GITHUB_")}
        env["PATH"] = os.pathsep.join([str(programs), sysconfig.get_path("scripts"), env["PATH"]])
        return command, env | {"ACT_DISABLE_VERSION_CHECK": "1"}

    def _git(self, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=self.repository, text=True).strip()


def _write_action(action, run):
    name = re.search("/(.*)@", action)[1]
    step = {"shell": "bash", "env": {"INPUTS": "${{ toJSON(inputs) }}"}}
    step["run"] = f'"{sys.executable}" -I "{__file__}" {name}'
    document = {"name": name, "runs": {"using": "composite", "steps": [step]}}
    document["inputs"] = {key: {"default": ""} for key in _INPUTS}
    (folder := run / "actions" / name).mkdir(parents=True)
    (folder / "action.yml").write_text(json.dumps(document))
    return folder


def _act_as(action, inputs, run):
    """Any other only saves time, or is what the machine has already."""
    env, artifacts = os.environ, run / "artifacts"
    if action == "checkout":
        subprocess.run(["git", "clone", "--quiet", env["FAKE_REPOSITORY"], "."], check=True)
        subprocess.run(["git", "checkout", "--quiet", "--detach", env["GITHUB_SHA"]], check=True)
    elif action.startswith("upload-") and not inputs["path"].startswith("~"):
        folder, *exclusions = inputs["path"].splitlines()
        skipped = [Path(pattern).name for pattern in exclusions]
        skipped += [] if inputs["include-hidden-files"] == "true" else [".*"]
        shutil.copytree(folder, artifacts / inputs["name"], ignore=shutil.ignore_patterns(*skipped))
    elif action == "download-artifact" and inputs["name"]:
        source = run.with_name(inputs["run-id"] or run.name) / "artifacts" / inputs["name"]
        shutil.copytree(source, inputs["path"])
    elif action == "download-artifact":
        found = list(artifacts.glob(inputs["pattern"]))
        for artifact in found:
            shutil.copytree(artifact, Path(inputs["path"], artifact.name if found[1:] else ""))
    elif action == "deploy-pages":
        site = str(artifacts / inputs["artifact_name"])
        (run / "asked").write_text(json.dumps([site, env["GITHUB_SHA"], env["GITHUB_REF_TYPE"]]))
        (run / "asked").rename(run / "deployment")
        while (run / "deployment").exists():
            time.sleep(0.05)


if __name__ == "__main__":
    _act_as(sys.argv[1], json.loads(os.environ["INPUTS"]), Path(os.environ["FAKE_RUN"]))
