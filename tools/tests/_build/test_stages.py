import io
import os
import tarfile

import pytest

from helpers.verdicts import refused
from wheelmill._base.errors import StepError
from wheelmill._build.compile.jobs import budget_jobs
from wheelmill._build.finish.repair import check_device_code_kept
from wheelmill._build.sources.archives import pack_sdist, unpack_sdist
from wheelmill._project.snapshot import read_source

GB = 10**9


@pytest.mark.parametrize(("cores", "memory", "jobs"), [(64, 16, 5), (2, 64, 2), (8, 1, 1)])
def test_jobs_are_bounded_by_cores_and_by_memory(cores, memory, jobs):
    assert budget_jobs(cores, memory * GB, 3 * GB) == jobs


def test_a_repair_that_changes_device_code_fails():
    check_device_code_kept({"a.so": ("1",)}, {"a.so": ("1",), "grafted.so": ("2",)})
    for after in ({"a.so": ("2",)}, {}):
        with pytest.raises(StepError, match=r"changed the device code in a\.so"):
            check_device_code_kept({"a.so": ("1",)}, after)


def test_an_sdist_ignores_times_and_umask(tmp_path):
    packed = []
    for mode, time in ((0o600, 0), (0o664, 10**9)):
        (tmp_path / "src").mkdir(exist_ok=True)
        (tmp_path / "src/PKG-INFO").write_text("Name: a")
        (tmp_path / "src/PKG-INFO").chmod(mode)
        os.utime(tmp_path / "src/PKG-INFO", (time, time))
        pack_sdist(tmp_path / "src", tmp_path / "a-1.tar.gz")
        packed.append((tmp_path / "a-1.tar.gz").read_bytes())
    assert packed[0] == packed[1]


def test_an_sdist_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    with refused("damaged-file"):
        unpack_sdist(tmp_path / "a.tar.gz", tmp_path / "in/src")
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.usefixtures("symlinks")
def test_outside_git_outputs_and_environments_are_no_source(tmp_path):
    for name in ("setup.py", "src/build/a.cu", "build/a.o", "env/pyvenv.cfg", ".env", "out/a.whl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "src/loop").symlink_to(tmp_path)
    assert read_source(tmp_path, (tmp_path / "out",)).files == ("setup.py", "src/build/a.cu")
