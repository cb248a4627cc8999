"""The choice of MSVC, by a real toolkit's header. Scripts stand in for Microsoft's programs."""

import os
import shlex

import pytest

from helpers.verdicts import refused
from wheelmill._base.errors import StepError
from wheelmill._targets.cuda import Cuda
from wheelmill._toolchain.msvc import choose_toolset, installed_toolkit


def script(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def choose(toolchain_for, tmp_path):
    toolkit = toolchain_for("12.8").cuda_target_dir  # it has include/ at its top, as on Windows

    def among(studios, **env):
        for name, versions in studios.items():
            (tmp_path / name / "VC/Auxiliary/Build").mkdir(parents=True)
            for version in versions:
                script(tmp_path / name / f"VC/Tools/MSVC/{version}/bin/Hostx64/x64/cl.exe")
        paths = shlex.join(str(tmp_path / name) for name in studios)
        vswhere = tmp_path / "Microsoft Visual Studio/Installer/vswhere.exe"
        script(vswhere, f"printf '%s\\r\\n' {paths}")
        env |= {"PROGRAMFILES(X86)": str(tmp_path), "PATH": str(tmp_path / "bin")}
        return choose_toolset(Cuda(12, 8), toolkit, env)

    return among


@pytest.mark.parametrize(
    ("studios", "chosen"),
    [
        ({"VS 2026": ["14.50.35717"], "VS 2022": ["14.29.30133", "14.44.35207"]}, "VS 2022"),
        ({"VS 2026": ["14.44.35207", "14.51.36231"]}, "VS 2026"),
    ],
)
def test_the_newest_msvc_that_the_toolkit_takes_is_chosen(choose, studios, chosen):
    toolset = choose(studios)
    assert (toolset.studio.name, str(toolset.version)) == (chosen, "14.44.35207")


def test_visual_studio_2026_alone_is_refused_before_the_build(choose):
    with refused("no-toolchain", r"takes MSVC 14\.10 to 14\.49, and only 14\.50\.35717"):
        choose({"VS 2026": ["14.50.35717"]})


def test_a_developer_prompt_is_kept_unless_the_toolkit_refuses_it(choose, tmp_path):
    script(tmp_path / "bin/cl")
    assert choose({}, VCTOOLSVERSION="14.29.30133") is None
    with refused("no-toolchain", r"this prompt has 14\.50\.35717"):
        choose({}, VCTOOLSVERSION="14.50.35717")
    with refused("no-toolchain", "compiles for x86"):
        choose({}, VCTOOLSVERSION="14.29.30133", VSCMD_ARG_TGT_ARCH="x86")


def test_the_prompts_variables_are_those_of_the_chosen_toolset(choose, tmp_path):
    toolset = choose({"VS 2026": ["14.44.35207", "14.50.35717"]})
    env = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}", "SAME": "1"}
    said = r'printf "SAME=1\r\nPath=C:/Jürgen\r\nVCToolsVersion=%s\r\n" {}'
    said += " | iconv -f utf-8 -t utf-16le"
    script(tmp_path / "bin/cmd", said.format('"${6#-vcvars_ver=}"'))
    assert toolset.variables(env) == {"PATH": "C:/Jürgen", "VCTOOLSVERSION": "14.44.35207"}
    script(tmp_path / "bin/cmd", said.format("14.50.35717"))
    with pytest.raises(StepError, match="did not set up MSVC"):
        toolset.variables(env)


@pytest.mark.parametrize("variable", ["CUDA_PATH", "CUDA_PATH_V12_8"])
def test_an_installed_toolkit_serves_only_its_own_version(toolchain_for, variable):
    prefix = toolchain_for("12.8").prefix
    assert installed_toolkit(Cuda(12, 8), {variable: str(prefix)}) == prefix
    assert installed_toolkit(Cuda(13, 0), {variable: str(prefix)}) is None
