"""What cmake is given on Windows, where a script's words are for Visual Studio's generator."""

import shlex

import pytest

from wheelmill._payloads.compiler_shim.cmake import for_ninja, type_to_set


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        (".. -A x64 -Thost=x64 -D A=1", ".. -DA=1"),
        ("-G 'Visual Studio 17 2022' -DCMAKE_GENERATOR_PLATFORM=x64 -S .", "-S ."),
        ("-G Ninja -B out", "-GNinja -B out"),
        ("--build . -- /m -v:q /p:CL_MPCount=4 -j4 -v", "--build . -- -j4 -v"),
        ("-E echo -A x64", "-E echo -A x64"),
    ],
)
def test_only_visual_studios_words_are_dropped(given, passed):
    assert for_ninja(shlex.split(given)) == shlex.split(passed)


@pytest.mark.parametrize(
    ("generator", "asked", "expected"),
    [
        ("Ninja", "--config RelWithDebInfo", "RelWithDebInfo"),
        ("Ninja", "--config=release", None),
        ("Ninja", "-j 2", None),
        ("Ninja Multi-Config", "--config Debug", None),
    ],
)
def test_the_type_that_a_build_asks_for(tmp_path, generator, asked, expected):
    cache = f"CMAKE_BUILD_TYPE:STRING=Release\nCMAKE_GENERATOR:INTERNAL={generator}\n"
    (tmp_path / "CMakeCache.txt").write_text(cache)
    assert type_to_set(["--build", str(tmp_path), *asked.split()]) == expected
