"""A wheel holds the program that the project's own build would make, or there is no wheel."""

import pytest

from helpers.building import (
    KERNEL,
    LINK,
    NVCC,
    WITH_TORCH,
    append,
    build,
    called,
    scripted_project,
)
from helpers.projects import replace_in, wheelmill, wheelmill_json
from wheelmill._targets.gpus import format_targets

pytestmark = pytest.mark.toolchain
slow = pytest.mark.integration
COMPILE = f"{NVCC} -c kernel.cu"
COUNT_ON_IMPORT = """
import ctypes, glob
assert ctypes.CDLL(*glob.glob(f"{__path__[0]}/*.so")).in_flight() == 1
"""
HOPPER = "-gencode arch=compute_90a,code=sm_90a"


def kernels_of(built):
    return " ".join(k for lib in built.facts.libraries for f in lib.fatbins for k in f.kernels)


def test_archives_keep_their_exports_and_headers_their_order(tmp_path):
    version = '#include <thrust/version.h>\nextern "C" int %s() { return THRUST_VERSION; }\n'
    files = {"own/thrust/version.h": "#define THRUST_VERSION 7\n"}
    files |= {f"{name}.cpp": version % name for name in ("own", "named", "supplied")}
    script = f"""{COMPILE}
        g++ -fPIC -isystem own -c own.cpp
        g++ -fPIC -I$CUDA_HOME/include -Iown -c named.cpp
        g++ -fPIC -c supplied.cpp
        ar rcs libcore.a own.o named.o supplied.o && rm own.o named.o supplied.o
        {LINK} -Wl,--whole-archive libcore.a -Wl,--no-whole-archive -lstdc++"""
    built = build(scripted_project(tmp_path, script, files))
    got = called(tmp_path, built.path, "api.own(), api.named() == api.supplied() > 200000")
    assert got == "7 True"


@slow
def test_a_kernel_that_only_a_bound_functor_launches_is_there(sample_project):
    project = sample_project("legacy")
    (project / "csrc/ops.cpp").write_text("")
    (project / "legacy_ops/__init__.py").write_text("")
    (project / "csrc/twice.cu").write_text(
        "#include <pybind11/pybind11.h>\n"
        "template <class T> __global__ void only_bound(T* x) { *x = 1; }\n"
        "template <class T> struct Launch {\n"
        "  void operator()(size_t x) const { only_bound<<<1, 1>>>((T*)x); }\n};\n"
        'PYBIND11_MODULE(_C, m) { m.def("launch", Launch<int>{}); }\n'
    )
    assert "only_bound" in kernels_of(build(project, *WITH_TORCH))


@slow
def test_a_guard_counts_the_exception_that_torch_throws(sample_project):
    project = sample_project("legacy")
    append(
        project / "csrc/ops.cpp",
        '\nextern "C" int in_flight() {\n  int count = -1;\n'
        "  struct Guard { int& count; ~Guard() { count = std::uncaught_exceptions(); } };\n"
        '  try { Guard guard{count}; TORCH_CHECK(false, "no"); } catch (...) {}\n'
        "  return count;\n}\n",
    )
    append(project / "legacy_ops/__init__.py", COUNT_ON_IMPORT)
    assert wheelmill_json(project, "test", build(project, *WITH_TORCH).path)["ok"]


@slow
def test_cub_keeps_the_namespace_of_its_gpus(tmp_path):
    files = {"kernel.cu": f"#include <cub/util_device.cuh>\n{KERNEL}"}
    assert "_900_NS" in kernels_of(build(scripted_project(tmp_path, f"{COMPILE}; {LINK}", files)))


@slow
def test_each_compile_runs_when_it_is_asked_for(tmp_path):
    """With that moment's variables, and so that a failed probe can be caught."""
    files = {f"{name}.c": f"int {name}(void) {{ return VALUE; }}\n" for name in ("one", "two")}
    files |= {"first/value.h": "#define VALUE 1\n", "second/value.h": "#define VALUE 2\n"}
    project = scripted_project(tmp_path, f"{COMPILE}; {LINK}", files)
    steps = """def build_extensions(self):
        open("probe.c", "w").write("#include <no_such_header.h>")
        try:
            self.compiler.compile(["probe.c"])
            raise SystemExit("the probe passed")
        except Exception:
            pass
        for source, folder in (("one.c", "first"), ("two.c", "second")):
            os.environ["CPATH"] = folder
            self.compiler.compile([source], extra_preargs=["-include", "value.h"])
        super().build_extensions()

    def build_extension("""
    replace_in(project / "setup.py", "def build_extension(", steps)
    assert called(project, build(project).path, "api.one(), api.two()") == "1 2"


@slow
def test_a_script_sees_a_whole_torch(tmp_path):
    probes = (
        "import ctypes, importlib.util, torch; assert importlib.util.find_spec('triton'); "
        "assert ctypes.CDLL('libcudnn.so.9').cudnnGetVersion() > 9000"
    )
    assert build(scripted_project(tmp_path, f"{COMPILE}; {LINK}", python=probes), *WITH_TORCH).path


@slow
@pytest.mark.parametrize("gpus", ["8.0", "8.0;9.0"])
def test_link_time_optimisation(tmp_path, gpus):
    nvcc = f"{NVCC} -arch=sm_80 -dlto"
    script = f"{nvcc} -dc kernel.cu; {nvcc} -dlink kernel.o -o link.o; {LINK} -lcudadevrt"
    built = build(scripted_project(tmp_path, script), gpus=gpus)
    (library,) = built.facts.libraries
    assert format_targets({i.target for i in library.images if not i.is_relocatable}) == gpus


@slow
def test_an_embedded_cubin_is_for_the_wheels_gpu_or_refused(tmp_path):
    script = f"nvcc -cubin $ARCH kernel.cu; bin2c kernel.cubin > $OUT/cubin.txt; {COMPILE}; {LINK}"
    project = scripted_project(tmp_path, script)
    native = ("--env", "ARCH=-arch=native")
    assert "sm_90, where it asked for this" in build(project, *native).said
    assert "one GPU at a time" in build(project, *native, gpus="8.0;9.0", expect=1).error
    assert "does not run on 9.0" in build(project, "--env", "ARCH=-arch=sm_80", expect=1).error


@slow
@pytest.mark.parametrize("linked_for", [HOPPER, "-arch=sm_80 " + HOPPER])
def test_a_device_link_gives_no_gpu_an_empty_image(tmp_path, linked_for):
    script = (
        f"{NVCC} {HOPPER} -dc kernel.cu; {NVCC} {linked_for} -dlink kernel.o; {LINK} -lcudadevrt"
    )
    assert "8.0 (A100)" in build(scripted_project(tmp_path, script), gpus="8.0;9.0", expect=1).error


@slow
def test_a_registered_kernel_is_in_the_code_for_each_gpu_that_we_add(tmp_path):
    guarded = (
        "template <class T> __global__ void newer(T* x) { *x = 1; }\nvoid go(int* x) {\n"
        "#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900\n  newer<<<1, 1>>>(x);\n#endif\n}\n"
    )
    files = {"kernel.cu": KERNEL + guarded}
    project = scripted_project(tmp_path, f"{COMPILE} $ARCH; {LINK}", files)
    error = build(project, "--env", "ARCH=-arch=sm_90", gpus="8.0;9.0", expect=1).error
    assert "[compile/lost-kernel]" in error
    assert "has newer for some GPUs" in error
    assert (
        "has newer for some GPUs"
        in build(project, "--env", "ARCH={gpus.nvcc}", gpus="8.0;9.0").said
    )


def test_a_swallowed_failure_fails_the_build_unless_it_is_waived(tmp_path):
    files = {"extra.cpp": "#include <no_such_header.h>\n", "retried.c": "int x = VALUE;\n"}
    files["has_avx.c"] = "#include <no_such_header.h>\nint main(void) { return 0; }\n"
    script = f"""g++ -c extra.cpp || true
        gcc -c has_avx.c || true
        gcc -c retried.c || gcc -DVALUE=1 -c retried.c
        {COMPILE}; {LINK}"""
    project = scripted_project(tmp_path, script, files)
    error = build(project, expect=1).error
    assert "[compile/failed-call] extra.cpp failed to compile" in error
    assert "retried.c" not in error
    built = build(project, "--set", 'waivers={check="compile", path="extra.cpp", reason="spare"}')
    assert "has_avx.c failed to compile" in built.said
    assert "stale" not in wheelmill(project, "verify", built.path).stdout


@slow
def test_a_swallowed_link_fails_the_build(tmp_path):
    script = f"{COMPILE}; {LINK}; g++ -shared kernel.o -lno_such -o $OUT/libmore.so || true"
    assert "libmore.so failed to link" in build(scripted_project(tmp_path, script), expect=1).error


@slow
def test_a_call_that_is_not_understood_stops_a_forgiving_script(tmp_path):
    script = f"nvcc -arch=hopper -c kernel.cu || true; {COMPILE}; {LINK}"
    assert "cannot follow" in build(scripted_project(tmp_path, script), expect=1).error


def test_a_build_sees_the_variables_that_its_user_names_and_is_redone_for_them(tmp_path):
    script = f'echo "$WANTED/$OTHER" > $OUT/seen.txt; {COMPILE}; {LINK}'
    project = scripted_project(tmp_path, script)
    for value in ("one", "two"):
        built = build(project, "--set", "pass-env=WANTED", WANTED=value, OTHER="secret")
        assert called(project, built.path, "open('scripted/seen.txt').read()") == f"{value}/"


@slow
def test_a_gpu_that_we_add_unregisters_no_kernel_in_a_call_of_several_files(tmp_path):
    guarded = (
        "template <class T> __global__ void older(T* x) { *x = 1; }\nvoid go(int* x) {\n"
        "#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 800\n  older<<<1, 1>>>(x);\n#endif\n}\n"
    )
    script = f"{COMPILE} more.cu -arch=sm_80; {LINK}"
    project = scripted_project(tmp_path, script, {"more.cu": guarded})
    assert "has older for some GPUs" in build(project, gpus="8.0;9.0", expect=1).error


@slow
def test_an_optional_extension_or_a_generated_source_is_not_lost(sample_project):
    project = sample_project("plain")
    (project / "shared.c").write_text("#ifdef FAST\n#error no\n#endif\nint shared;\n")
    (project / "made.cpp.in").write_text("#error no\n")
    more = (
        'Extension("plain.fast", ["shared.c"], define_macros=[("FAST", 1)], optional=True), '
        'Extension("plain.slow", ["shared.c"]), '
    )
    replace_in(project / "setup.py", "ext_modules=[", f"ext_modules=[{more}")
    replace_in(
        project / "setup.py",
        "        library = ",
        '        if extension.sources == ["shared.c"]:\n'
        '            subprocess.call("cp made.cpp.in made.cpp; g++ -c made.cpp", shell=True)\n'
        "            return super().build_extension(extension)\n        library = ",
    )
    error = build(project, expect=1).error
    assert "shared.c failed to build" in error
    assert "made.cpp failed to compile" in error


@slow
def test_probes_get_true_answers_and_odd_calls_work(tmp_path):
    files = {"has_foo.c": "int main(void) { return 0; }\n", "all.h": "#include <vector>\n"}
    files["kernel.cu"] = KERNEL + 'extern "C" int value() { return VALUE; }\n'
    script = f"""echo > $TMPDIR/probe.cu
        nvcc -arch=sm_110 -c $TMPDIR/probe.cu -o $TMPDIR/probe.o && value=110 || value=7
        gcc -c has_foo.c -o probe.obj; gcc probe.obj -lfoo -o has_foo || true
        g++ -x c++-header all.h -o all.h.gch
        {COMPILE} -Xlinker "" -DVALUE=$value -gencode arch=compute_90,code=sm_90,
        ar rcs libk.a kernel.o
        g++ -shared -Wl,--whole-archive,libk.a,--no-whole-archive,-lcudart_static,-lrt,-ldl \\
            -pthread -o $OUT/libapi.so"""
    assert (
        called(tmp_path, build(scripted_project(tmp_path, script, files)).path, "api.value()")
        == "7"
    )
