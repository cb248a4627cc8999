"""PyPI's refusals come in the preflight, and its caches are waited for."""

import os
from datetime import UTC, datetime, timedelta

import pytest

from helpers.releases import DEFAULT, PURE, SDIST, metadata
from wheelmill._base.calls import Reporter
from wheelmill._release.contents import read_release
from wheelmill._release.destinations import open_destinations

LICENSED = {"format": "2.4", "headers": ["License-File: LICENSE"]}


def broken_rules(project):
    release = read_release(project.plan, project.dist)
    places = open_destinations(project.plan.matrix, release, project.folder, Reporter())
    return list(dict.fromkeys(places.repository.broken_rules()))


@pytest.mark.parametrize("file", [DEFAULT, SDIST])
@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"summary": "x" * 512}, None),
        ({"summary": "x" * 513}, "The summary of demo has 513 characters"),
        ({"headers": ["Classifier: Environment :: GPU :: NVIDIA CUDA"]}, None),
        (
            {"headers": ["Classifier: Environment :: GPU :: Nvidia CUDA"]},
            "Did you mean 'Environment :: GPU :: NVIDIA CUDA'?",
        ),
        ({"headers": ["Classifier: Natural Language :: Ukranian"]}, "Use 'Natural Language :: Ukr"),
        ({"headers": ["Classifier: Private :: Do Not Upload"]}, "meant to be public"),
        ({"headers": [f"Project-URL: {'x' * 33}, https://example.invalid"]}, "stops at 32"),
        ({"headers": ["Project-URL: Code, HTTPS://example.org:8443/a b?c#d"]}, None),
        ({"headers": ["Project-URL: Code, git@example.org:a/b.git"]}, "links to 'git@"),
        ({"headers": ["Project-URL: Mail, mailto:a@example.org"]}, "links to 'mailto:"),
        ({"headers": ["Home-page: www.example.org"]}, "links to 'www."),
        ({"headers": ["Download-URL: https://example.org:port/"]}, "links to 'https:"),
        ({"headers": ["Author-email: A B <a+b@mail.example.org>"]}, None),
        ({"headers": ["Author-email: a@example"]}, "e-mail address 'a@example'"),
        ({"headers": ["Maintainer-email: a@host.local"]}, "e-mail address 'a@host.local'"),
        (LICENSED, "names the License-File LICENSE but lacks demo-1.0"),
        (LICENSED | {"format": "2.1"}, None),
    ],
)
def test_metadata_that_pypi_refuses_is_found_first(project, pypi, file, fields, complaint):
    project.prepare(f"{{repository: '{pypi.url}'}}")
    if file == SDIST:
        project.make_sdist("1.0", {"PKG-INFO": metadata("1.0", **fields)})
    else:
        project.rebuild(file, **fields)
    assert [complaint in rule for rule in broken_rules(project)] == ([True] if complaint else [])


@pytest.mark.parametrize(
    ("zeros", "noise", "is_refused"), [(63, 0, False), (65, 0, True), (65, 2, False)]
)
def test_a_large_wheel_may_not_unpack_to_50_times_its_size(project, pypi, zeros, noise, is_refused):
    project.prepare(f"{{repository: '{pypi.url}'}}")
    content = bytes(zeros * 2**20) + os.urandom(noise * 2**20)
    project.rebuild(PURE, extra={"demo/table": content})
    assert ["over 50 times" in rule for rule in broken_rules(project)] == [True] * is_refused


def test_a_packed_license_and_a_private_servers_classifier_pass(project, serve):
    project.prepare(f"{{repository: '{serve(project.folder)}'}}")
    fields = LICENSED | {"headers": [*LICENSED["headers"], "Classifier: Private :: Do Not Upload"]}
    project.rebuild(DEFAULT, extra={"demo-1.0.dist-info/licenses/LICENSE": ""}, **fields)
    project.make_sdist("1.0", {"PKG-INFO": metadata("1.0", **fields), "LICENSE": ""})
    assert not broken_rules(project)


@pytest.mark.parametrize(("days", "is_closed"), [(13, False), (15, True)])
def test_a_version_takes_no_new_file_after_14_days(project, pypi, publish, days, is_closed):
    project.prepare(f"{{repository: '{pypi.url}'}}")
    pypi.add("demo-0.9.tar.gz", b"", datetime.now(UTC) - timedelta(days=400))
    pypi.add(PURE, (project.dist / PURE).read_bytes(), datetime.now(UTC) - timedelta(days=days))
    code, text = publish()
    assert (code, text.count("no new files after 14 days")) == ((1, 2) if is_closed else (0, 0))


@pytest.mark.integration
@pytest.mark.parametrize("is_rerun", [False, True])
def test_pages_that_are_stale_for_300_seconds_are_waited_for(
    project, pypi, publish, login, clock, is_rerun
):
    project.prepare(f"{{repository: '{pypi.url}', index: site}}")
    pypi.stale_for = 300
    if is_rerun:
        pypi.add(DEFAULT, (project.dist / DEFAULT).read_bytes())
    code, text = publish("--upload")
    assert code == 0, text
    assert clock.now >= 300
    held = {name: file["data"] for name, file in pypi.files.items()}
    assert held == {name: (project.dist / name).read_bytes() for name in (DEFAULT, PURE, SDIST)}
