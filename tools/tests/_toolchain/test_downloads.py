"""Downloads from a loopback server that cuts, changes or refuses them."""

import hashlib
import io
import json
import random
import tarfile
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from helpers.servers import PASSWORD, USER, Guarded, running
from helpers.verdicts import refused
from wheelmill._base.calls import Reporter
from wheelmill._base.errors import StepError
from wheelmill._targets.platform import LINUX_X86_64
from wheelmill._toolchain import needs
from wheelmill._toolchain.lockfile import LOCK_FILE, Pin, Solution, write_lock
from wheelmill._toolchain.settings import load_settings
from wheelmill._toolchain.toolbox import Toolbox
from wheelmill._toolchain.torch_sdk import fetch_headers, shim_symbols

SHIM = """
AOTI_TORCH_EXPORT int32_t aoti_torch_device_type_cuda();
AOTI_TORCH_EXPORT AOTITorchError
aoti_torch_get_dim(AtenTensorHandle tensor, int64_t* ret_dim);
#ifdef USE_CUDA
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_get_current_cuda_stream(int32_t index, void** out);
#endif
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content, asked = self.server.content, self.headers["Range"]
        if asked and self.server.honours_ranges:
            first, last = asked.removeprefix("bytes=").split("-")
            if not first:
                first, last = len(content) - int(last), ""
            first, last = int(first), int(last or len(content) - 1)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            content = content[first : last + 1]
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.server.sent += len(content)
        self.server.requests += 1
        is_cut = self.server.cuts or self.server.requests == self.server.cut_request
        self.wfile.write(content[: len(content) // 2] if is_cut else content)

    def do_HEAD(self):
        self.send_response(self.server.head_status)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def log_message(self, *_):
        pass


class Notes(Reporter, list):
    note = list.append


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.cuts, server.honours_ranges, server.sent, server.requests = False, True, 0, 0
        server.cut_request, server.head_status = None, 200
        server.url = f"http://127.0.0.1:{server.server_port}/channel"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def conda_package(content):
    index = {"name": "python", "version": "3.12.0", "build": "0", "build_number": 0}
    paths = {"paths": [{"_path": "bin/python", "path_type": "hardlink"}], "paths_version": 1}
    files = {"info/index.json": json.dumps(index), "info/paths.json": json.dumps(paths)}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:bz2") as tar:
        for name, text in {**files, "bin/python": content}.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()


@pytest.fixture
def install(server, tmp_path, toolbox):
    server.content = conda_package("sound")
    sha256 = hashlib.sha256(server.content).hexdigest()
    pin = Pin("python", "3.12.0", sha256, "0", LINUX_X86_64.conda_subdir, "tar.bz2")
    need = needs.python("3.12", LINUX_X86_64)
    write_lock(tmp_path / LOCK_FILE, {need.key: Solution(need.specs, (pin,))})
    settings = toolbox.settings.model_copy(
        update={"cache": tmp_path / "cache", "channel": server.url}
    )
    return lambda: Toolbox(settings, tmp_path / LOCK_FILE, Reporter()).python("3.12", LINUX_X86_64)


def test_a_changed_package_stops_the_install(server, install, tmp_path):
    server.content = conda_package("changed")
    with pytest.raises(StepError, match="does not match its hash in the lock"):
        install()
    assert list((tmp_path / "cache/toolchains").iterdir()) == []


def test_a_cut_download_leaves_nothing_and_the_next_run_recovers(server, install, tmp_path):
    server.cuts = True
    with pytest.raises(StepError, match="Check the network"):
        install()
    assert list((tmp_path / "cache/toolchains").iterdir()) == []
    server.cuts = False
    assert install().read_text() == "sound"
    server.cuts = True
    assert install().read_text() == "sound"


@pytest.fixture
def private_channel(tmp_path):
    """Its address has a token in its path, and no login yet."""
    folder, content = tmp_path / "served/t/t0ken-of-ours/channel", conda_package("sound")
    row = {
        "name": "python",
        "version": "3.12.0",
        "build": "0_cpython",
        "build_number": 0,
        "depends": [],
    }
    row["sha256"] = hashlib.sha256(content).hexdigest()
    for subdir, packages in (
        ("linux-64", {"python-3.12.0-0_cpython.tar.bz2": row}),
        ("noarch", {}),
    ):
        (folder / subdir).mkdir(parents=True)
        repodata = {"info": {"subdir": subdir}, "packages": packages}
        (folder / subdir / "repodata.json").write_text(json.dumps(repodata))
    (folder / "linux-64/python-3.12.0-0_cpython.tar.bz2").write_bytes(content)
    with running(partial(Guarded, directory=tmp_path / "served")) as url:
        yield f"{url}t/t0ken-of-ours/channel"


def test_a_channels_login_is_used_and_neither_shown_nor_kept(
    private_channel, tmp_path, monkeypatch
):
    def python(version, password):
        monkeypatch.setenv("WHEELMILL_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv(
            "WHEELMILL_CHANNEL", private_channel.replace("//", f"//{USER}:{password}@")
        )
        settings = load_settings(tmp_path)
        assert password not in repr(settings)
        return Toolbox(settings, None, Reporter()).python(version, LINUX_X86_64)

    with pytest.raises(StepError, match="401") as refusal:
        python("3.12", "wr0ng/p@ss")
    with refused("no-toolchain") as lacking:
        python("3.13", PASSWORD)
    assert python("3.12", PASSWORD).read_text() == "sound"
    files = filter(Path.is_file, (tmp_path / "cache").rglob("*"))
    kept = b"".join([f"{refusal.value}{lacking.value}".encode(), *map(Path.read_bytes, files)])
    assert [word for word in ("wr0ng", PASSWORD, "t0ken") if word.encode() in kept] == []


@pytest.mark.parametrize(
    "channel", ["me:s3cret@127.0.0.1/x", "https://me:s3cret@127.0.0.1/x?a=s3cret"]
)
def test_a_wrong_channel_is_not_repeated(channel, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHEELMILL_CHANNEL", channel)
    code, report = cli("test", "--json")
    assert (code, report["error"].startswith("WHEELMILL_CHANNEL")) == (2, True)
    assert "s3cret" not in report["error"]


def torch_wheel(shim):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        wheel.writestr("torch/include/torch/csrc/inductor/aoti_torch/c/shim.h", shim)
        for number in range(100):
            wheel.writestr(f"torch/include/ATen/{number}.h", random.Random(number).randbytes(999))
        wheel.writestr("torch/lib/libtorch_cuda.so", random.Random(0).randbytes(20 * 2**20))
        wheel.writestr("torch/include/apart.h", "")
    return archive.getvalue()


def test_headers_come_without_the_rest_of_the_wheel(server, tmp_path):
    server.content = torch_wheel(SHIM)
    checksum = fetch_headers(server.url, tmp_path / "a", Reporter())
    assert server.sent < len(server.content) / 2
    assert server.requests <= 4
    assert len(list(tmp_path.glob("a/**/*.h"))) == 102
    assert shim_symbols(tmp_path / "a") == {
        "torch_cpu": ["aoti_torch_device_type_cuda", "aoti_torch_get_dim"],
        "torch_cuda": ["aoti_torch_get_current_cuda_stream"],
    }
    server.honours_ranges, notes = False, Notes()
    assert fetch_headers(server.url, tmp_path / "b", notes) == checksum
    assert "the whole wheel is fetched" in notes[0]
    server.content = torch_wheel(f"{SHIM} ")
    assert fetch_headers(server.url, tmp_path / "c", notes) != checksum


@pytest.mark.parametrize("fault", [{"cut_request": 1}, {"cut_request": 2}, {"head_status": 403}])
def test_one_fault_does_not_cost_the_whole_wheel(server, tmp_path, fault):
    server.content = torch_wheel(SHIM)
    vars(server).update(fault)
    checksum = fetch_headers(server.url, tmp_path / "a", Reporter())
    assert server.sent < len(server.content) / 2
    server.honours_ranges = False
    assert fetch_headers(server.url, tmp_path / "b", Reporter()) == checksum


def test_cut_headers_are_an_error_that_hides_the_password(server, tmp_path):
    server.content, server.cuts = torch_wheel(SHIM), True
    with pytest.raises(StepError, match=r"Cannot reach http://127\.0\.0\.1:\d+/channel") as failure:
        fetch_headers(server.url.replace("//", "//user:secret@"), tmp_path, Reporter())
    assert "secret" not in str(failure.value)
