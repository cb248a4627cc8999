"""Libraries that are linked against our C++ runtime share the system's, within their tag."""

import ctypes
import re
import subprocess
import sys

import pytest

from helpers.compiling import run
from wheelmill._loader.policy import policy_for
from wheelmill._toolchain.cxx_runtime import cxx_runtime

HEADERS = "charconv exception filesystem iostream memory_resource regex sstream system_error thread"
INCLUDES = "".join(f"#include <{name}>\n" for name in HEADERS.split())
CORE = """
std::error_code size_of(const char* path) {
  std::error_code error;
  (void)std::filesystem::file_size(path, error);
  return error;
}
void must_exist(const char* path) { (void)std::filesystem::file_size(path); }
int kind_of_current() {
  try { throw; } catch (const std::invalid_argument&) { return 1; } catch (...) { return 0; }
}
int in_flight() { return std::uncaught_exceptions(); }
void set_up(std::terminate_handler handler, std::pmr::memory_resource* resource) {
  std::exception_ptr copied = std::current_exception();
  std::set_terminate(handler);
  std::pmr::set_default_resource(resource);
  std::cout.precision(3);
}
"""
USER = """
std::error_code size_of(const char*);
void must_exist(const char*);
int kind_of_current();
int in_flight();
void set_up(std::terminate_handler, std::pmr::memory_resource*);
static void handler() {}
static bool early = bool(std::cout << "early ");
extern "C" void report() {
  int count = -1, kind = -1, caught = 0;
  struct Guard { int& count; ~Guard() { count = in_flight(); } };
  try { Guard guard{count}; throw std::invalid_argument("n"); }
  catch (...) { kind = kind_of_current(); }
  try { must_exist("/no/such"); } catch (const std::filesystem::filesystem_error&) { caught = 1; }
  static std::pmr::monotonic_buffer_resource resource;
  std::thread([] { set_up(handler, &resource); }).join();
  char text[32] = {};
  std::to_chars(text, text + 31, 0.25);
  std::ostringstream stream;
  stream << text;
  std::cout << count << kind << caught
            << (size_of("/no/such") == std::errc::no_such_file_or_directory)
            << (std::get_terminate() == handler)
            << (std::pmr::get_default_resource() == &resource)
            << std::regex_match(stream.str(), std::regex("0.2+5")) << ' ' << 1.0 / 3 << std::flush;
}
"""


@pytest.fixture(scope="module")
def libraries(toolbox, toolchain_for, compiler, tmp_path_factory):
    runtime = f"-L{cxx_runtime(toolchain_for('12.8'), '2.28', toolbox.cache)}"
    flags = (runtime, "-pthread", "-lstdc++")
    core = compiler.library(code=INCLUDES + CORE, flags=flags)
    return core, compiler.library(core, code=INCLUDES + USER, flags=flags)


def test_two_libraries_have_one_runtime(libraries):
    load = f"import ctypes; ctypes.CDLL({str(libraries[1])!r}).report()"
    assert subprocess.check_output([sys.executable, "-c", load], text=True) == "early 1111111 0.333"


def test_a_random_device_knows_its_entropy(toolbox, compiler):
    code = '#include <random>\nextern "C" int bits() { return std::random_device().entropy(); }'
    runtime = f"-L{cxx_runtime(compiler.toolchain, '2.28', toolbox.cache)}"
    ours, plain = (compiler.library(code=code, flags=flags) for flags in ((runtime,), ()))
    assert ctypes.CDLL(ours).bits() == ctypes.CDLL(plain).bits()


def test_they_need_nothing_newer_than_the_tag_and_export_none_of_the_archive(libraries, compiler):
    policy = policy_for(compiler.toolchain.target.wheel_tag("2.28"))
    for library in libraries:
        symbols = run(compiler.toolchain.tool("nm"), "-D", library)
        versions = set(re.findall(r"@((?:GLIBCXX|CXXABI)_\S+)", symbols))
        assert "GLIBCXX_3.4" in versions
        assert all(map(policy.allows, versions))
        assert not re.search(r" T _ZNSt(10filesystem|3pmr)", symbols)
