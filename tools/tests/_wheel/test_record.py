import json

import pytest

from wheelmill._base.errors import InputError
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import parse_targets
from wheelmill._targets.label import Label
from wheelmill._wheel.record import BuildRecord, GpuException

TABLE = {"library": "a.so", "kernel": "*gemm*", "cuda": "11.8", "gpus": "9.0a", "reason": "wgmma"}


def test_a_record_reads_back_unchanged():
    exception = GpuException.from_table(TABLE)
    record = BuildRecord(
        Label("cu128"), Cuda(12, 8), parse_targets("8.0;12.0+PTX"), (exception,), commit="abc"
    )
    assert exception.to_table() == TABLE
    assert BuildRecord.from_json(record.to_json().encode()) == record


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"gpus": "9.0", "reason": "r"}, "a library, a source or a kernel"),
        ({"source": "a.cu", "gpus": "9.0"}, "a reason"),
        ({**TABLE, "reason": " "}, "must be text"),
        ({**TABLE, "gpus": 9.0}, "in quotes"),
        ({**TABLE, "libary": "x"}, "Did you mean 'library'"),
        ({**TABLE, "cuda": "eleven"}, "like 12.8"),
    ],
)
def test_a_wrong_exception_says_what_is_wrong(table, words):
    with pytest.raises(InputError, match=words):
        GpuException.from_table(table)


@pytest.mark.parametrize("change", [{"cuda": "twelve"}, {"gpus": 9}, {"schema": 2}])
def test_a_damaged_or_newer_record_is_refused(change):
    fields = json.loads(BuildRecord(Label("cu128"), Cuda(12, 8), parse_targets("9.0")).to_json())
    with pytest.raises(InputError, match=r"wheelmill\.json is"):
        BuildRecord.from_json(json.dumps(fields | change).encode())
