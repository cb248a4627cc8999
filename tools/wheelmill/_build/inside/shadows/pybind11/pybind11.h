// What stays of pybind11 once python_free.py has taken the real declarations out.
#pragma once

// pybind11 includes these for some Pythons only.
#include <atomic>
#include <mutex>

#include_next <pybind11/pybind11.h>

namespace pybind11 {}
namespace py = pybind11;

// A pass for a GPU emits no host code, but it must see a module's definition, which may be all that
// instantiates a kernel. These take the same functions, and so instantiate the same.
#ifdef __CUDA_ARCH__
namespace pybind11 {
struct arg {
  explicit arg(const char* = nullptr) {}
  template <class Value>
  arg& operator=(Value&&) { return *this; }
  arg& noconvert(bool = true) { return *this; }
  arg& none(bool = true) { return *this; }
};
struct kw_only {};
struct pos_only {};
struct gil_scoped_release {};
template <class... Guards>
struct call_guard {};
struct module_ {
  template <class... Arguments>
  module_& def(const char*, Arguments&&...) { return *this; }
  module_ def_submodule(const char*, const char* = nullptr) { return *this; }
  arg attr(const char*) { return arg(); }
  arg doc() { return arg(); }
};
using module = module_;
}  // namespace pybind11

#undef PYBIND11_MODULE
#define PYBIND11_MODULE(name, variable, ...) \
  void PYBIND11_CONCAT(pybind11_init_, name)(::pybind11::module_& variable)
#endif
