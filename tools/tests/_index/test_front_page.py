"""The front page, in Chromium, as people use it."""

import json
import os
import shutil
import subprocess
import sys
from urllib.parse import urlencode

import pytest

from benchmarks.front_page import catalog_of_a_farm
from helpers.servers import Installer
from helpers.sites import Farm, link, write_page
from helpers.wheelcraft import LINUX, make_wheel
from wheelmill._index.entry import PassedTest
from wheelmill._index.front_page import PROBE
from wheelmill._index.pages import render_pages
from wheelmill._targets.cuda import Cuda
from wheelmill._targets.gpus import PRODUCTS
from wheelmill._targets.platform import Platform, host_glibc
from wheelmill._targets.versions import RUNNING_PYTHON

pytestmark = pytest.mark.integration
MARKUP = """<img src=x onerror="document.title='ran'"></script>{gpu}'"""
PHONE = {"width": 360, "height": 740}
CLIPBOARD = ["clipboard-read", "clipboard-write"]
HOPPER = {
    "package": "demo",
    "gpu": "H100",
    "driver": "570",
    "platform": "linux-x86_64",
    "python": "3.12",
    "torch": "2.10.0",
    "cuda": "12.8",
}
YANKED = f"demo-3.0+cu128-{LINUX}.whl"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    farm = Farm(tmp_path_factory.mktemp("farm"))
    tested = {"trials": (PassedTest(level="imported"), PassedTest(level="gpu"))}
    farm.add("1.0+cu128", "8.0;9.0+PTX", torch="==2.9.1")
    farm.add("1.5+cu128", "8.0;9.0+PTX", torch="==2.10.0")
    for label, gpus in (("", "8.0;9.0+PTX"), (".sm80", "8.0"), (".sm90", "9.0")):
        listing = {"summary": MARKUP} | (tested if gpus == "9.0" else {})
        farm.add(f"2.0+cu128{label}", gpus, torch="==2.10.0", python=">=3.12", listing=listing)
    farm.add("3.0+cu128", "8.0;9.0+PTX", torch="==2.10.0", listing={"yanked": MARKUP})
    farm.add("1.0+cu128", "8.0;9.0", name="ops", tag="cp312-cp312-manylinux_2_28_x86_64")
    farm.add("1.0", "9.0", name="both", needs={"cuda": Cuda(12, 8)})
    farm.add("1.0", name="both", tag="py3-none-any")
    farm.add("1.0+cu128", "9.0", name="gone", listing={"yanked": ""})
    return farm.write()


def commands(page):
    return page.locator("#answer code").all_inner_texts()


def form(page):
    fields = page.locator("#machine [name]:visible").all()
    return {field.get_attribute("name"): field.input_value() for field in fields}


def follow(page, selector):
    """Click a link to another choice."""
    page.evaluate("void (moved = new Promise(done => addEventListener('hashchange', done)))")
    page.click(selector) if selector else page.go_back()
    page.evaluate("moved.then(() => null)")


def test_it_asks_first_and_says_how_to_find_out(visit, site):
    page = visit(site, permissions=CLIPBOARD)
    assert set(form(page).values()) == {""}
    assert "nvidia-smi names your GPU and driver" in page.inner_text("#machine")
    page.click("#probe button")
    page.wait_for_selector("text=Copied")
    assert page.evaluate("navigator.clipboard.readText()") == PROBE
    for name, value in HOPPER.items():
        assert not commands(page)
        (page.fill if name in ("gpu", "torch") else page.select_option)(f"[name={name}]", value)
    page.click("[aria-label='Copy the command']")
    page.wait_for_selector("#answer >> text=Copied")
    expected = f'pip install "demo==2.0+cu128" --extra-index-url {page.site}cu128/'
    assert commands(page) == [page.evaluate("navigator.clipboard.readText()")] == [expected]


def test_cards_are_found_by_name(visit, site):
    page = visit(site, HOPPER)
    listed = page.eval_on_selector_all("#gpus option", "all => all.map(option => option.value)")
    assert {"RTX 3060", "RTX A6000", "GTX 1660", "L4", "none"} < set(listed)
    names = {name: str(gpu) for name, gpu in PRODUCTS.items()} | {
        "NVIDIA GeForce RTX 4070 Ti SUPER": "8.9",
        "rtx3060 laptop gpu": "8.6",
        "4090": "8.9",
        "a6000": "8.6",
        "Tesla V100-SXM2-16GB": "7.0",
        "NVIDIA RTX 4000 SFF Ada Generation": "8.9",
        "sm_90a": "9.0",
        **dict.fromkeys(("RTX 4000", "6000", "NVIDIA A10...", "Radeon 7900", "1.0")),
    }
    read = "names => names.map(name => READERS.gpu(name)?.[0].capability ?? null)"
    assert dict(zip(names, page.evaluate(read, list(names)), strict=True)) == names
    read = "texts => texts.map(text => READERS.gpu(text)?.map(gpu => gpu.capability) ?? null)"
    several = ["A100 and T4", "A100 T4", "8.0 7.5", "A100 X9000"]
    assert page.evaluate(read, several) == [*[["8.0", "7.5"]] * 3, None]
    page.fill("[name=gpu]", "RTX 9999")
    assert not page.inner_text("#problems"), "it may not be finished"
    page.keyboard.press("Tab")
    assert "compute capability" in page.inner_text("#problems")
    assert not commands(page)


@pytest.mark.parametrize(
    ("changes", "version", "remedy"),
    [({"torch": "2.9.1"}, "1.0", "torch 2.10.0."), ({"python": "3.11"}, "1.5", "Python 3.12, ")],
)
def test_an_older_release_is_given_where_only_that_fits(visit, site, changes, version, remedy):
    page = visit(site, HOPPER | changes)
    assert commands(page) == [
        f'pip install "demo=={version}+cu128" --extra-index-url {page.site}cu128/'
    ]
    assert page.inner_text(".older").startswith("2.0 is newer, but does not fit. It needs ")
    assert f"It would fit with {remedy}" in page.inner_text(".older")


@pytest.mark.parametrize(
    ("changes", "why", "remedy"),
    [
        ({"driver": "470.82"}, "or later, and this is 470.82.", "driver 525 or later"),
        ({"gpu": "T4"}, "not for the T4 (7.5)", "a GPU like the A100, RTX 3090, "),
        ({"gpu": "H100, T4"}, "not for the T4 (7.5)", "a GPU like the A100, RTX 3090, "),
        ({"platform": "linux-aarch64"}, "not linux-aarch64", "Linux x86-64"),
        ({"package": "ops", "python": "3.13"}, "not Python 3.13.", "Python 3.12"),
        ({"cuda": "cpu"}, "2.10.0 (no CUDA) cannot use the GPU", "a torch built for CUDA 12.1, "),
        ({"glibc": "2.17"}, "and this is 2.17.", "glibc 2.28 or later"),
        ({"torch": "2.8.0", "driver": "470"}, "is 2.8.0", "torch 2.10.0, and driver 525 or later"),
    ],
)
def test_nothing_fits_and_what_would(visit, site, changes, why, remedy):
    page = visit(site, HOPPER | changes)
    assert not commands(page)
    assert page.inner_text("#verdict h2") == "Nothing fits"
    assert why in page.inner_text("#verdict .why")
    assert page.locator("#verdict li").first.inner_text().startswith(remedy)


def test_a_wheel_with_no_gpu_code_is_no_answer_for_a_gpu(visit, site):
    page = visit(site, HOPPER | {"package": "both", "gpu": "T4"})
    assert not commands(page)
    follow(page, ".fallback a")
    assert "py3-none-any" in commands(page)[0]
    assert "leaves that unused" in page.inner_text("article .warning")
    assert "uninstall first" in page.inner_text("article")
    page.select_option("[name=package]", "gone")
    assert "Every release of gone is yanked." in page.inner_text("#verdict")


def test_reload_back_and_a_shared_address_show_the_same(visit, site):
    page, seen = visit(site, HOPPER), []
    for step in (
        lambda: page.click(".tools >> text=uv project"),
        lambda: page.locator("[name=torch]").press_sequentially("+cu130"),
        lambda: page.fill("#pasted", "torch 2.9.1+cu126 CUDA 12.6"),
        lambda: page.select_option("[name=driver]", "450"),
        lambda: page.select_option("[name=package]", "ops"),
    ):
        seen.append((page.url, form(page), page.inner_text("#answer")))
        step()
    assert len({answer for *_, answer in seen}) == len(seen)
    for url, fields, answer in reversed(seen):
        follow(page, None)
        assert (page.url, form(page), page.inner_text("#answer")) == (url, fields, answer)
        page.reload()
        for each in (page, visit(url)):
            assert (form(each), each.inner_text("#answer")) == (fields, answer)


def test_a_row_for_another_gpu_warns(visit, site):
    page = visit(site, HOPPER)
    follow(page, "tbody >> text=cu128-sm80")
    assert "will not run on your machine" in page.inner_text("article .warning")
    assert "not for the H100" in page.inner_text("article .warning")
    page.fill("[name=gpu]", "T4")
    assert page.is_visible("#verdict")
    page.fill("[name=gpu]", "A100")
    assert not page.locator("#answer .warning").count()
    follow(page, "text=Back to the recommended wheel")
    follow(page, ".smaller a")
    assert '"demo==2.0+cu128.sm80"' in commands(page)[0]


def test_a_yank_shows_wherever_its_file_is_listed(visit, site):
    page = visit(site, viewport=PHONE)
    page.goto(f"{page.site}#{YANKED}")
    page.reload()
    for place in ("article .warning", "tbody .yanked", "#releases .yanked:visible"):
        assert page.locator(place).first.inner_text() == f"Yanked: {MARKUP}"
    assert "Not checked against your GPU" in page.inner_text("article")
    assert page.inner_text("#summary") == MARKUP
    assert page.title() == "Install 4 packages"
    page.click("#releases del:visible")
    page.wait_for_url(f"{page.site}cu128/demo/")
    assert f"{YANKED} Yanked: {MARKUP}" in page.inner_text("body").splitlines()
    assert page.locator("mark").count() == 1


def test_a_yank_shows_on_a_page_that_was_taken_over(visit, index, tmp_path):
    old = [link(f"https://example.invalid/demo-0.{n}.tar.gz") for n in (1, 2)]
    write_page(tmp_path / "old/all.html", *old)
    Farm(tmp_path).add("1.0")
    index(tmp_path / "dist", "--take-over", tmp_path / "old", "--find-links", "all.html")
    page = visit(index("--yank", "demo==0.1", "--reason", MARKUP))
    page.goto(f"{page.site}all.html")
    assert page.locator("mark").all_inner_texts() == [f"Yanked: {MARKUP}"]
    (tmp_path / "site/wheelmill-index.json").unlink()
    index(tmp_path / "dist", "--rebuild")
    assert (tmp_path / "site/all.html").read_text().count("<mark>") == 1
    assert "<mark>" not in (index("--unyank", "demo==0.1") / "all.html").read_text()


@pytest.mark.parametrize("path", ["", "cu128/", "cu128/demo/"])
def test_every_page_fits_a_phone(visit, serve, site, path):
    url = serve(site) + path
    page = visit(url, HOPPER, viewport=PHONE, is_mobile=True)
    assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [360, 360]
    assert set(serve.requests) - {"/favicon.ico"} == {f"/{path}"}


def test_the_grid_says_how_far_each_wheel_was_tested_at_any_width(visit, site):
    page = visit(site, HOPPER, permissions=CLIPBOARD)
    rows = {row.split()[0]: row for row in page.locator("tbody tr").all_inner_texts()}
    assert rows["cu128-sm90"].endswith("Run on a GPU")
    assert all(word in rows["cu128"] for word in ("fits", "PTX", "525", "MB", "No record"))
    assert "fits" not in rows["cu128-sm80"]
    for width in (1400, 1000, 800, 600, 320):
        page.set_viewport_size({"width": width, "height": 800})
        for cell in page.locator("td.tested").all():
            assert cell.evaluate("cell => cell.getBoundingClientRect().right") <= width
    page.click("#answer code")
    page.keyboard.press("Control+C")
    expected = f'pip install "demo==2.0+cu128" --extra-index-url {page.site}cu128/'
    assert page.evaluate("navigator.clipboard.readText()") == expected


def test_without_a_script_it_leads_to_the_files(visit, site):
    page = visit(site, java_script_enabled=False)
    assert not page.is_visible("#machine")
    assert "--extra-index-url" in page.inner_text("main")
    page.click("summary >> text=ops")
    page.click("#releases a:visible")
    assert "ops-1.0+cu128-cp312" in page.inner_text("body")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("nope/", "no package “nope”"),
        ("%E0%A4%A", "no package"),
        ("demo-9.whl", "no wheel “demo-9.whl”"),
        ("constructor=1&__proto__=x", "“constructor”"),
        (urlencode(HOPPER | {"package": MARKUP}), f"no package “{MARKUP}”"),
        *((urlencode(HOPPER | {key: "x"}), "“x”") for key in HOPPER if key != "package"),
    ],
)
def test_a_wrong_address_gets_a_message_and_a_form_that_works(visit, serve, site, address, message):
    page = visit(f"{serve(site)}#{address}")
    assert message in page.inner_text("#problems")
    assert not commands(page)
    page.select_option("[name=package]", "demo")
    page.fill("#pasted", f"GPU H100, 9.0, 570.1\n{REST}")
    assert not page.inner_text("#problems")
    assert len(commands(page)) == 1


def test_a_farm_of_3000_wheels_is_a_light_page(visit, tmp_path):
    text = render_pages(catalog_of_a_farm(packages=1))["index.html"]
    (tmp_path / "index.html").write_text(text)
    assert len(text) < 400_000
    page = visit(tmp_path, HOPPER | {"package": "ops0"})
    assert "ops0==" in commands(page)[0]
    assert page.locator("tbody tr").count() == 30
    page.click("text=Show all 300 wheels")
    assert page.locator("tbody tr").count() == 300


REST = "System Linux x86_64 glibc 2.35\nPython 3.12.3\ntorch 2.10.0+cu128 CUDA 12.8\n"
READ = {"platform": "linux-x86_64", "glibc": "2.35", "python": "3.12.3"}
READ |= {"torch": "2.10.0", "cuda": "12.8"}
SMI = """
| NVIDIA-SMI 550.54.15              Driver Version: 550.54.14      CUDA Version: 12.4     |
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
|   0  NVIDIA A100-SXM4-80GB          On  |   00000000:07:00.0 Off |                    0 |
| N/A   30C    P0             60W /  400W |       0MiB /  81920MiB |      0%      Default |
|   1  NVIDIA GeForce RTX 4060 ...  WDDM  |   00000000:01:00.0  On |                  N/A |
|    0   N/A  N/A      1234      C   python                                       500MiB |
"""
PASTED = [
    (
        f"(env) me@box:~$ {PROBE}\nGPU NVIDIA H200, 9.0, 580.95.05\nNVIDIA H200, 9.0, 580.95.05\n"
        f"Tesla T4, 7.5, 580.95.05\n{REST}(env) me@box:~$ ",
        {"gpu": "H200 (9.0), Tesla T4 (7.5)", "driver": "580.95.05", **READ},
    ),
    (
        f"PS C:\\> {PROBE}\r\nGPU NVIDIA GeForce RTX 5090, 12.0, 576.02  \r\n"
        "System Windows AMD64  \r\nPython 3.14.0rc1t\r\ntorch 2.10.0+cpu CUDA None\r\nPS C:\\>",
        {"gpu": "GeForce RTX 5090 (12.0)", "driver": "576.02", "platform": "windows-amd64"}
        | {"python": "3.14.0t", "torch": "2.10.0", "cuda": "cpu"},
    ),
    (
        "> GPU None\n> System Darwin arm64\n> Python 3.13.1\n> torch None CUDA None",
        {"gpu": "none", "platform": "macos-arm64", "python": "3.13.1", "torch": "none"},
    ),
    (SMI, {"gpu": "A100-SXM4-80GB, GeForce RTX 4060 ...", "driver": "550.54.14"}),
    (
        f'GPU Field "compute_cap" is not a valid field to query.\n{SMI}{REST}',
        {"gpu": "A100-SXM4-80GB, GeForce RTX 4060 ...", "driver": "550.54.14", **READ},
    ),
    (f"GPU Failed to initialize NVML: Driver/library version mismatch\n{REST}", READ),
    ("zsh: command not found: nvidia-smi", {"gpu": "none"}),
    (
        "System Linux x86_64\ntorch 2.6.0a0+df5bbc0 CUDA 12.6",
        {"platform": "other", "torch": "2.6.0a0", "cuda": "12.6"},
    ),
    (f"{PROBE}\n{MARKUP}", {}),
]


@pytest.mark.parametrize(("text", "expected"), PASTED, ids=range(len(PASTED)))
def test_pasted_text_fills_the_form(visit, site, text, expected):
    page = visit(site)
    page.fill("#pasted", text)
    assert {name: value for name, value in form(page).items() if value} == expected
    assert not page.inner_text("#problems")
    assert ("no answer in that" in page.inner_text("#read")) == (not expected)


def test_doctor_s_header_fills_the_form(visit, site, cli):
    flags = ("--driver=570.86", "--platform=linux-x86_64", "--glibc=2.35", "--python=3.12.3")
    _, text = cli("doctor", "--index", site, "--gpus=A100,9.0", "--torch=2.10.0+cu128", *flags)
    (page := visit(site)).fill("#pasted", text)
    assert form(page) == {
        "package": "",
        "gpu": "A100 (8.0), H100 (9.0)",
        "driver": "570.86",
        **READ,
    }


@pytest.mark.parametrize("shell", ["bash", "zsh", "pwsh"])
@pytest.mark.parametrize("is_bare", [True, False])
def test_the_line_runs_in_a_shell_and_imports_no_torch(visit, site, tmp_path, shell, is_bare):
    program = shutil.which(shell) or pytest.skip(f"{shell} is not installed")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    expected = {"gpu": "none", "torch": "none"}
    if not is_bare:
        (smi := tmp_path / "env/bin/nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4, 8.9, 550.1")
        smi.chmod(0o755)
        (torch := next(tmp_path.glob("env/lib/*/site-packages")) / "torch").mkdir()
        (torch / "__init__.py").write_text("import os; os.abort()")
        (torch / "version.py").write_text("__version__ = '2.9.1'\ncuda: str = '12.6'")
        expected = {"gpu": "L4 (8.9)", "driver": "550.1", "torch": "2.9.1", "cuda": "12.6"}
    page = visit(site)
    env = os.environ | {"PATH": str(tmp_path / "env/bin"), "POWERSHELL_TELEMETRY_OPTOUT": "1"}
    command = [program, "-c", page.inner_text("#probe code")]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    page.fill("#pasted", done.stdout)
    python = ".".join(map(str, sys.version_info[:3]))
    here = {"platform": str(Platform.host()), "glibc": host_glibc(), "python": python}
    assert form(page) == {"package": "", **expected, **here}


@pytest.mark.parametrize("tool", ["pip", "uv", "uv project"])
@pytest.mark.parametrize("find_links", [(), ("{cuda.label}.html",)])
def test_real_installers_get_the_wheel(visit, serve, index, tmp_path, tool, find_links):
    farm, tag = Farm(tmp_path), f"py3-none-manylinux_2_17_{Platform.host().machine}"
    for version, gpus in (
        ("1.0+cu128", "7.5;9.0"),
        ("1.0+cu128.sm75", "7.5"),
        ("2.0+cu128", "9.0"),
    ):
        farm.add(version, gpus, torch=">=2.9", tag=tag)
    farm.add("2.0", torch=">=2.9", tag="py3-none-any")
    for name, version in (("torch", "2.10.0"), ("torch", "2.11.0"), ("demo", "9")):
        make_wheel(tmp_path / "public", {}, name=name, version=version, tag="py3-none-any")
    public = serve(index(tmp_path / "public", output="default")) + "pure/"
    (app := tmp_path / "app").mkdir()
    user = Installer(tool.split()[0], app / ".venv", public)
    if tool == "uv project":
        del user._env["UV_NO_CONFIG"]  # it would hide the index in the project's own file
    (app / "pyproject.toml").write_text(
        f"[project]\nname = 'app'\nversion = '1'\nrequires-python = '>={RUNNING_PYTHON}'\n"
    )
    here = {"platform": str(Platform.host()), "python": RUNNING_PYTHON}
    choice = HOPPER | here | {"torch": "none", "driver": "550"}
    page = visit(farm.write(find_links=find_links), choice)
    page.get_by_role("button", name=tool, exact=True).click()
    in_project = f" --project {json.dumps(str(app))}" * (tool == "uv project")
    for gpu, version in (
        ("T4", "1.0+cu128"),
        ("H100", "2.0+cu128"),
        ("none", "2.0"),
        ("T4", "1.0+cu128"),
    ):
        page.fill("[name=gpu]", gpu)
        user.paste(commands(page)[0] + in_project)
        if in_project:
            (app / "uv.lock").unlink()
            user.paste(f"uv sync{in_project}")
        assert (user.version_of("demo"), user.version_of("torch")) == (version, "2.10.0")
