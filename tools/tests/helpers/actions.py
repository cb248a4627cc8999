"""A script that takes the place of each of GitHub's own actions, under act.

Artifacts and caches go to act's servers, by the protocols that the real actions speak.
"""

import io
import json
import os
import subprocess
import sys
import time
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

INPUTS = ("name", "path", "pattern", "merge-multiple", "run-id", "github-token", "overwrite")
INPUTS += ("include-hidden-files", "if-no-files-found", "artifact_name", "key", "restore-keys")


def _send(url, data=None, method=None, **headers):
    assert url.startswith("http://127.0.0.1:"), url
    with build_opener(ProxyHandler({})).open(Request(url, data, headers, method=method)) as answer:
        return answer.read()


def _artifacts(call, run=None, **fields):
    service = f"{os.environ['ACTIONS_RESULTS_URL']}twirp/github.actions.results.api.v1"
    fields["workflow_run_backend_id"] = run or os.environ["GITHUB_RUN_ID"]
    return json.loads(_send(f"{service}.ArtifactService/{call}", json.dumps(fields).encode()))


def _names(run=None):
    return [each["name"] for each in _artifacts("ListArtifacts", run).get("artifacts", ())]


def _place(text):
    """Each job has a home of its own, as on a new machine."""
    return Path(text.replace("~", f"{os.environ['RUNNER_TEMP']}/home", 1)).absolute()


def _packed(patterns, with_hidden=True):
    """As in @actions/glob, a pattern covers all below what it matches. None: there is no file."""
    first, *exclusions = patterns.splitlines()
    assert all(line.startswith("!") for line in exclusions), "only one search path is supported"
    top, excluded = _place(first), [_place(line[1:]).parts for line in exclusions]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in filter(Path.is_file, (top, *top.rglob("*"))):
            is_hidden = any(part.startswith(".") for part in path.relative_to(top.parent).parts)
            is_excluded = any(
                len(parts) <= len(path.parts) and all(map(fnmatchcase, path.parts, parts))
                for parts in excluded
            )
            if not is_excluded and (with_hidden or not is_hidden):
                archive.write(path, path.name if path == top else path.relative_to(top))
    return buffer.getvalue() if archive.namelist() else None


def _unpack(content, folder):
    zipfile.ZipFile(io.BytesIO(content)).extractall(folder)


def _fetch(name, folder, run=None):
    assert name in _names(run), f"Artifact '{name}' not found"
    _unpack(_send(_artifacts("GetSignedArtifactURL", run, name=name)["signedUrl"]), folder)


def checkout(_):
    env = os.environ
    subprocess.run(["git", "clone", "--quiet", env["FAKE_REPOSITORY"], "."], check=True)
    subprocess.run(["git", "checkout", "--quiet", "--detach", env["GITHUB_SHA"]], check=True)
    # The jobs share this machine's toolchains, but none of their compiled objects.
    Path(env["GITHUB_ENV"]).write_text(f"SCCACHE_DIR={_place('~/.cache/wheelmill/sccache')}\n")


def upload_artifact(inputs):
    name = inputs["name"]
    if not (content := _packed(inputs["path"], inputs["include-hidden-files"] == "true")):
        assert inputs["if-no-files-found"] != "error", "No files were found"
        return
    if name in _names():
        assert inputs["overwrite"] == "true", f"An artifact named {name} exists already"
        _artifacts("DeleteArtifact", name=name)
    url = _artifacts("CreateArtifact", name=name, version=4)["signedUploadUrl"]
    _send(f"{url}&comp=block", content, "PUT")
    _artifacts("FinalizeArtifact", name=name, size=len(content))


def download_artifact(inputs):
    run = inputs["github-token"] and inputs["run-id"]  # without a token, it sees only its own run
    names = [inputs["name"]] if inputs["name"] else _names(run)
    names = [name for name in names if fnmatchcase(name, inputs["pattern"] or "*")]
    is_flat = len(names) == 1 or inputs["merge-multiple"] == "true"
    for name in names:
        _fetch(name, _place(inputs["path"]) / ("" if is_flat else name), run)


def _caches(path, *arguments, **headers):
    url = f"{os.environ['ACTIONS_CACHE_URL']}_apis/artifactcache/{path}"
    return json.loads(_send(url, *arguments, **headers) or "null")


def cache(inputs):
    keys = ",".join([inputs["key"], *inputs["restore-keys"].split()])
    if found := _caches(f"cache?{urlencode({'keys': keys, 'version': inputs['path']})}"):
        _unpack(_send(found["archiveLocation"]), _place(inputs["path"]))


def cache_save(inputs):
    if content := _packed(inputs["path"]):
        entry = {"key": inputs["key"], "version": inputs["path"], "cacheSize": len(content)}
        place = f"caches/{_caches('caches', json.dumps(entry).encode())['cacheId']}"
        _caches(place, content, "PATCH", **{"Content-Range": f"bytes 0-{len(content) - 1}/*"})
        _caches(place, b"{}")


def deploy_pages(inputs):
    env = os.environ
    run = Path(env["FAKE_RUN"])
    _fetch(inputs["artifact_name"], site := run / "pages")
    (run / "asked").write_text(json.dumps([str(site), env["GITHUB_SHA"], env["GITHUB_REF_TYPE"]]))
    (run / "asked").rename(run / "deployment")
    while (run / "deployment").exists():
        time.sleep(0.05)


# Any other, such as setup-python, gives what the machine has already.
STAND_INS = {
    "checkout": checkout,
    "upload-artifact": upload_artifact,
    "upload-pages-artifact": upload_artifact,
    "download-artifact": download_artifact,
    "cache": cache,
    "cache-save": cache_save,
    "deploy-pages": deploy_pages,
}

if __name__ == "__main__":
    STAND_INS[sys.argv[1]](json.loads(os.environ["INPUTS"]))
