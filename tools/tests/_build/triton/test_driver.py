"""The launcher's calls, as a driver that is compiled against the real cuda.h reads them."""

import ctypes
import struct

import pytest

torch = pytest.importorskip("torch")
driver = pytest.importorskip("wheelmill._payloads.triton_runtime.driver")

DRIVER = r"""
#include <cuda.h>
#include <stdio.h>
#include <string.h>
extern "C" {
char said[200], parameters[16];
int shared_limit, modules;
CUcontext current;
CUresult cuDeviceGet(CUdevice* device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { *context = current; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule*, const void*) { return ++modules, CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return --modules, CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 256 : 0;
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = (CUfunction)0x1122334455;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) shared_limit = value;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** each, void** extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (each || c->attrs || c->numAttrs || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END)
    return CUDA_ERROR_INVALID_VALUE;
  memcpy(parameters, extra[1], *(size_t*)extra[3]);
  sprintf(said, "%p: %u %u %u of %u %u %u, %u bytes, on %p", function, c->gridDimX, c->gridDimY,
          c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, c->hStream);
  return CUDA_SUCCESS;
}
}
"""


@pytest.fixture
def library(compiler, monkeypatch):
    headers = compiler.toolchain.cuda_target_dir / "include"
    loaded = ctypes.CDLL(str(compiler.library(code=DRIVER, flags=(f"-I{headers}",))))
    monkeypatch.setattr(driver, "_library", lambda: loaded)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0xABCDEF0123, False)
    return loaded


@pytest.mark.parametrize("has_context", [True, False])
def test_a_launch_arrives_whole(library, has_context):
    function = driver.Function(0, b"cubin", "kernel", threads=128, shared=65536, size=16)
    assert ctypes.c_int.in_dll(library, "shared_limit").value == 65536
    if not has_context:  # as in autograd's thread
        library.cuCtxSetCurrent(None)
    for count in (7, 8):
        function.launch(count, 2, 3, given := struct.pack("Qif", 2**40, count, 0.5))
        assert (ctypes.c_char * 16).in_dll(library, "parameters").raw == given
        said = (ctypes.c_char * 200).in_dll(library, "said").value.decode()
        assert said == f"0x1122334455: {count} 2 3 of 128 1 1, 65536 bytes, on 0xabcdef0123"


def test_more_threads_than_the_registers_allow_are_a_miss(library):
    driver.Function(0, b"cubin", "kernel", threads=256, shared=0, size=16)
    modules = ctypes.c_int.in_dll(library, "modules")
    before = modules.value
    with pytest.raises(driver.MissError, match="registers for 256 of its 512 threads"):
        driver.Function(0, b"cubin", "kernel", threads=512, shared=0, size=16)
    assert modules.value == before
