"""Assertions on what the gate says of a wheel, and on refusals of input."""

from contextlib import contextmanager

import pytest

from wheelmill import InputError
from wheelmill._gate.judge import judge
from wheelmill._gate.terms import Promise
from wheelmill._targets.gpus import parse_targets
from wheelmill._wheel.read import read_facts


def findings(path, gpus=None, **promise):
    return judge(
        read_facts(path), Promise(targets=gpus and parse_targets(gpus), **promise)
    ).findings


def assert_sound(path, gpus=None, **promise):
    assert findings(path, gpus, **promise) == ()


def only(severity, code, path, gpus=None, **promise):
    """The message of the single finding of that severity. A warning stands with no error."""
    found = findings(path, gpus, **promise)
    wanted = [finding for finding in found if finding.severity in ("error", severity)]
    assert [(finding.severity, finding.code) for finding in wanted] == [(severity, code)], found
    return wanted[0].message


@contextmanager
def refused(code, naming=None):
    """Expects an input error of that code, whose message matches the pattern `naming`."""
    with pytest.raises(InputError, match=naming) as caught:
        yield caught
    assert caught.value.code == code, caught.value
