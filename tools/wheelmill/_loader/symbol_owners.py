"""Whose a symbol is, by its name alone, where the library that defines it cannot be read."""

import re

_FIRST_NAME = re.compile(r"_Z(?:T[VIST]|GV|Th?n?\d+_)?N?[KVRO]*(\d{1,3})")
# The interpreter and the libraries that it links give these to every library, linked or not.
_IN_EVERY_PROCESS = re.compile(
    r"_?Py.*|__.*|_(Unwind|ITM|IO)_.*|_(exit|setjmp|longjmp)|_?environ|(open|fork)pty|login_tty"
    r"|(pthread|sem|clock|timer|shm|aio|mq)_.*|dl(m?open|v?sym|close|error|addr1?|info)"
    r"|(a?(sin|cos|tan)h?|atan2|sincos|(exp|log)(2|10|m1|1p|b)?|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma"
    r"|ceil|floor|trunc|l{0,2}(round|rint)|nearbyint|f(mod|max|min|ma|dim|abs)|remainder|remquo"
    r"|next(after|toward)|ilogb|scalbl?n|nan|[jy][01n]|c(abs|arg|exp|log|pow|sqrt|a?(sin|cos|tan)h?))"
    r"[fl]?(_r)?|fe(get|set|test|clear|raise|hold|update|enable|disable)\w+"
)
_OF_LIBC = re.compile(
    r"mem(cpy|set|cmp|move)|str(len|n?cmp)|(m|c|re)alloc|free|abort|v?[fs]?n?printf"
)
_OF_CUDA = re.compile(
    r"(cu(da|blas|dnn|fft|rand|solver|sparse|pti|tensor|dss)?|nccl|nv(rtc|ml|tx|vm|jpeg|comp))[A-Z].*"
    r"|nv(JitLink|Fatbin|shmem|infer).*|npp[is]?[A-Z].*|cudnn|nvcomp"
)
_OF_TORCH = re.compile(r"at|c10d?|caffe2|torch|aoti|THP.*")
# libtorch carries these, and exports them.
_WITH_TORCH = re.compile(
    r"pybind11|gloo|tensorpipe|libkineto|fmt|google|onnx.*|fbgemm|dnnl|mkl|MKL|cblas|LAPACKE|Dfti.*"
    r"|v(ml|sl|m?[sdcz])[A-Z].*|Sleef|cpuinfo|pthreadpool|xnn|nnp|pytorch|TH[A-Z].*|GOMP|omp"
)
_FORTRAN = re.compile(r"[a-z\d]+_")


def first_name(symbol: str) -> str:
    """A C symbol's prefix, or a C++ one's outermost namespace or name. Empty for `std`."""
    if not symbol.startswith("_Z"):
        return symbol.partition("_")[0]
    found = _FIRST_NAME.match(symbol)
    return symbol[found.end() :][: int(found[1])] if found else ""


def is_in_every_process(symbol: str) -> bool:
    return _IN_EVERY_PROCESS.fullmatch(symbol) is not None


def is_of_libc(symbol: str) -> bool:
    """Among those that nearly every library calls."""
    return _OF_LIBC.fullmatch(symbol) is not None


def is_of_cxx_runtime(symbol: str) -> bool:
    return first_name(symbol) in ("", "__gnu_cxx", "__cxxabiv1")


def is_of_cuda(symbol: str) -> bool:
    return _OF_CUDA.fullmatch(symbol) is not None


def is_device_link(symbol: str) -> bool:
    return symbol.startswith("__cudaRegisterLinkedBinary")


def is_of_torch(symbol: str) -> bool:
    return _OF_TORCH.fullmatch(first_name(symbol)) is not None


def comes_with_torch(symbol: str) -> bool:
    return bool(_WITH_TORCH.fullmatch(first_name(symbol)) or _FORTRAN.fullmatch(symbol))
