"""Run a build workflow's own commands on this machine, with folders for GitHub's artifacts.

It knows only as much of GitHub's syntax as that workflow uses for its Linux jobs.
"""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from ruamel.yaml import YAML

from helpers.projects import git

_STEPS_TO_RUN = ("Plan", "Build", "Test", "Merge the parts")


def read_workflow(path):
    return YAML(typ="safe").load(path)


def run_workflow(repository, path, scratch):
    """The folder of the artifact `dist`, and the names of the jobs that ran."""
    jobs, ran = read_workflow(repository / path)["jobs"], []

    def run(kind, matrix):
        ran.append(f"{kind} {matrix.get('name', '')}".strip())
        return _run_job(jobs[kind], matrix, repository, scratch / ran[-1], scratch / "artifacts")

    outputs = run("plan", {})
    run("source", {})
    for cell in json.loads(outputs["cells"]):
        run("build", cell)
    for test in json.loads(outputs["tests"]):
        if test["system"].startswith("linux"):
            run("test", test)
    run("collect", {})
    return scratch / "artifacts/dist", ran


def _run_job(job, matrix, repository, machine, artifacts):
    workspace, output = machine / "workspace", machine / "output"
    workspace.mkdir(parents=True)
    output.touch()
    context = {f"matrix.{key}": value for key, value in matrix.items()} | {"runner.temp": machine}

    def expand(text):
        return re.sub(r"\$\{\{ (\S+) }}", lambda found: str(context[found[1]]), str(text))

    env = os.environ | {name: expand(text) for name, text in job.get("env", {}).items()}
    env |= {"GITHUB_OUTPUT": str(output), "RUNNER_TEMP": str(machine)}
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env["PATH"]])
    for step in job["steps"]:
        action = step.get("uses", "").split("@")[0].removeprefix("actions/")
        if step.get("name") in _STEPS_TO_RUN:
            command = ["bash", "-eo", "pipefail", "-c", step["run"]]
            subprocess.run(command, cwd=workspace, env=env, check=True)
        elif action == "checkout":
            git(workspace, "clone", repository, ".")
        elif action.endswith("-artifact") and "if" not in step:
            inputs = {name: expand(text) for name, text in step["with"].items()}
            (_upload if action == "upload-artifact" else _download)(inputs, workspace, artifacts)
    return dict(line.split("=", 1) for line in output.read_text().splitlines())


def _upload(inputs, workspace, artifacts):
    folder, *exclusions = inputs["path"].split()
    skipped = [Path(pattern).name for pattern in exclusions]
    skipped += [] if inputs.get("include-hidden-files") == "True" else [".*"]
    ignore = shutil.ignore_patterns(*skipped)
    shutil.copytree(workspace / folder, artifacts / inputs["name"], ignore=ignore)


def _download(inputs, workspace, artifacts):
    if "name" in inputs:
        shutil.copytree(artifacts / inputs["name"], workspace / inputs["path"])
    else:
        for artifact in artifacts.glob(inputs["pattern"]):
            shutil.copytree(artifact, workspace / inputs["path"] / artifact.name)
