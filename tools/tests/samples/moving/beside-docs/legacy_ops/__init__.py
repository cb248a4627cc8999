import torch  # noqa: F401 (loads the libraries that the extension needs)

try:
    from legacy_ops._C import explain
except ModuleNotFoundError:
    explain = None
