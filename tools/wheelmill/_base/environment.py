"""What child programs inherit of wheelmill's environment, and the secrets in it.

Where other people's code runs, it gets the variables of these lists, and no others. Each list is
a pattern for whole names.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from wheelmill._base.addresses import hide_logins


def _any_of(*rows: str) -> str:
    return "|".join(name for row in rows for name in row.split())


NETWORK = _any_of(r"(?i:(https?|no|all)_proxy) SSL_CERT_(FILE|DIR) \w+_CA_BUNDLE SYSTEMROOT")
# Who the user is, and where programs and files lie. Python has Windows' names in capitals.
SYSTEM = _any_of(
    r"PATH HOME USER LOGNAME SHELL TERM LANG LANGUAGE LC_\w+ TZ TMPDIR TEMP TMP LD_LIBRARY_PATH",
    r"XDG_\w+_(HOME|DIRS?) DYLD_(FALLBACK_)?LIBRARY_PATH CI NO_COLOR",
    r"SYSTEM(ROOT|DRIVE) WINDIR COMSPEC PATHEXT OS USER(NAME|PROFILE|DOMAIN) HOME(DRIVE|PATH)",
    r"(LOCAL)?APPDATA PROGRAMDATA ALLUSERSPROFILE (COMMON)?PROGRAM(FILES|FILES\(X86\)|W6432)",
    r"PROCESSOR_\w+ NUMBER_OF_PROCESSORS PSMODULEPATH",
)
_TOOLKIT = r"CUDA_(HOME|ROOT|PATH(_V\d+_\d+)?)"
_MSVC = _any_of(
    r"INCLUDE EXTERNAL_INCLUDE LIB LIBPATH PLATFORM DEVENVDIR VISUALSTUDIOVERSION VSCMD_\w+",
    r"V[CS](IDE)?INSTALLDIR VCTOOLS(INSTALLDIR|REDISTDIR|VERSION) VS\d+COMNTOOLS COMMANDPROMPTTYPE",
    r"WINDOWS(SDK\w+|LIBPATH) UCRTVERSION UNIVERSALCRTSDKDIR (EXTENSION|NETFX)SDKDIR",
    r"FRAMEWORK(40)?(DIR|VERSION)(32|64)?",
)
# With these, a dependency is compiled as it would be on the user's own install.
COMPILERS = _any_of(
    r"CC CXX FC AR CUDACXX CUDAHOSTCXX (C|CXX|CPP|F|LD|CUDA)FLAGS C(_INCLUDE_|PLUS_INCLUDE_)?PATH",
    r"LIBRARY_PATH PKG_CONFIG_PATH CMAKE_(ARGS|GENERATOR|PREFIX_PATH|BUILD_PARALLEL_LEVEL)",
    r"MAX_JOBS TORCH_CUDA_ARCH_LIST (CARGO|RUSTUP)_HOME SDKROOT MACOSX_DEPLOYMENT_TARGET",
    _TOOLKIT,
    _MSVC,
)

# Each holds addresses, any of which may have a login.
INDEXES = _any_of(r"UV_(DEFAULT_INDEX|INDEX) (UV|PIP)_((EXTRA_)?INDEX_URL|FIND_LINKS)")
INDEX_LOGINS = _any_of(r"UV_INDEX_\w+_(USERNAME|PASSWORD) UV_GITHUB_TOKEN")
# What the keyrings of hosted indexes make a login from.
KEYRING_LOGINS = _any_of(
    r"(AWS|AZURE|CLOUDSDK|ARTIFACTS_KEYRING|KEYRING|PYTHON_KEYRING)_\w+",
    r"GOOGLE_APPLICATION_CREDENTIALS VSS_NUGET_EXTERNAL_FEED_ENDPOINTS",
)
FOR_UV = _any_of(
    SYSTEM,
    NETWORK,
    INDEXES,
    r"UV_(CACHE_DIR|NO_CACHE|CONFIG_FILE|NO_(SYSTEM_)?CONFIG|OFFLINE|LINK_MODE|COMPILE_BYTECODE)",
    r"UV_(INDEX_STRATEGY|INSECURE_HOST|NATIVE_TLS|SYSTEM_CERTS|TLS_CA_STORE|KEYRING_PROVIDER)",
    r"UV_(EXCLUDE(_NEWER)?|(BUILD_)?CONSTRAINT|OVERRIDE|PRERELEASE|RESOLUTION|FORK_STRATEGY)",
    r"UV_(\w+_TIMEOUT|HTTP_RETRIES|CONCURRENT_\w+|CREDENTIALS_DIR|PYTHON_INSTALL_DIR|GIT_LFS)",
    r"UV_(STACK_SIZE|SKIP_WHEEL_FILENAME_CHECK) SSL_CLIENT_CERT NETRC DBUS_SESSION_BUS_ADDRESS",
    r"SSH_AUTH_SOCK GIT_(SSH(_COMMAND)?|SSL_CAINFO)",
)
# TRITON_INTERPRET and NUMBA_ENABLE_CUDASIM must stay out: with either left in the shell, kernels
# would run on the CPU and count as run on the GPU.
FOR_TESTS = _any_of(
    SYSTEM,
    NETWORK,
    _TOOLKIT,
    _MSVC,
    r"CC CXX LD_PRELOAD LIBRARY_PATH (CUDA|NVIDIA)_VISIBLE_DEVICES NVIDIA_TF32_OVERRIDE",
    r"CUDA_(DEVICE_ORDER|LAUNCH_BLOCKING|MODULE_LOADING|CACHE_\w+|MPS_\w+|\w+_PTX_JIT)",
    r"CUBLAS_WORKSPACE_CONFIG NCCL_\w+ GLOO_SOCKET_IFNAME \w+_NUM_THREADS KMP_\w+",
    r"PYTORCH_(CUDA_)?ALLOC_CONF TORCH_(HOME|EXTENSIONS_DIR) (TORCHINDUCTOR|TRITON)_CACHE_DIR",
    r"TRITON_(HOME|LIBCUDA_PATH|PTXAS_PATH) HF_(HOME|ENDPOINT)",
    r"HF_HUB_(CACHE|OFFLINE|DISABLE_\w+|\w+_TIMEOUT)",
)
# MSVC needs its prompt's variables, but none that adds a compiler flag, as CL does.
FOR_WINDOWS_BUILDS = _any_of(SYSTEM, NETWORK, _MSVC, "NVTOOLSEXT_PATH")
FOR_MACOS_BUILDS = _any_of(
    SYSTEM,
    NETWORK,
    INDEXES,
    r"PIP_(NO_INDEX|CERT|TRUSTED_HOST|CONFIG_FILE|(NO_)?CACHE_DIR|(DEFAULT_)?TIMEOUT|RETRIES)",
    r"DEVELOPER_DIR SDKROOT HOMEBREW_(PREFIX|CELLAR|REPOSITORY|NO_\w+) (CARGO|RUSTUP)_HOME",
)
# These reach cibuildwheel and Docker or podman, and not the container.
FOR_CONTAINER_PROGRAMS = _any_of(
    SYSTEM,
    NETWORK,
    r"(DOCKER|CONTAINERS?|PODMAN|STORAGE)_\w+ REGISTRY_AUTH_FILE DBUS_SESSION_BUS_ADDRESS",
    r"SSH_AUTH_SOCK AWS_\w+ PYTHONPATH",
)
# What sccache's server reads to find its store: a folder, Redis, S3 or GitHub's cache.
FOR_SCCACHE = _any_of(r"(SCCACHE|AWS)_\w+ ACTIONS_(CACHE_\w+|RESULTS_URL|RUNTIME_(TOKEN|URL))")

CREDENTIALS = _any_of(
    r"TWINE_PASSWORD (GH|GITHUB)(_ENTERPRISE)?_TOKEN ACTIONS_(ID_TOKEN_REQUEST|RUNTIME)_TOKEN",
    r"UV_(INDEX_\w+_PASSWORD|PUBLISH_(TOKEN|PASSWORD)|GITHUB_TOKEN) SCCACHE_\w+_(PASSWORD|TOKEN)",
    r"AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN)",
)
# Anything shorter, such as `1` or `Release`, would be found all over a log.
_SHORTEST_HIDDEN = 8
# Each value that a package was given during this call, and what is shown for it.
PASSED: ContextVar[dict[str, str]] = ContextVar("passed")


def inherited_env(*, only: str = ".+", without: str = "") -> dict[str, str]:
    """The variables whose whole names match the pattern `only`, and not `without`."""
    return {
        name: text
        for name, text in os.environ.items()
        if re.fullmatch(only, name) and not re.fullmatch(without, name)
    }


def named_env(patterns: Sequence[str]) -> dict[str, str]:
    """The variables that a package asks for. Until the call ends, `redacted` hides their values.

    A credential that wheelmill knows passes only by its full name, and never by a wildcard.
    """
    found = {
        name: text
        for name, text in sorted(os.environ.items())
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
        and (name in patterns or not re.fullmatch(CREDENTIALS, name))
    }
    for name, text in found.items():
        PASSED.get({}).update(dict.fromkeys(text.splitlines(), f"${name}"))
    return found


def redactor(*secrets: str) -> Callable[[str], str]:
    """`redacted`, for many lines."""
    passed = PASSED.get({})
    shown = {value: text for value, text in passed.items() if len(value) >= _SHORTEST_HIDDEN}
    credentials = list(inherited_env(only=CREDENTIALS).values())
    # A proxy is often written with no scheme, and so is not known for an address.
    credentials += re.findall(
        r"(?m)^(?:\w+://)?[^:/@]+:(.+)@", "\n".join(inherited_env(only=NETWORK).values())
    )
    shown |= dict.fromkeys(filter(None, (*secrets, *credentials)), "***")
    longest_first = sorted(shown, key=len, reverse=True)

    def redact(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, shown[secret])
        return hide_logins(text)

    return redact


def redacted(text: str, *secrets: str) -> str:
    """Keep credentials out of whatever a tool or a server says back."""
    return redactor(*secrets)(text)
