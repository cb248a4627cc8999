from helpers.compiling import compiler, compiler_for
from helpers.wheelcraft import cli, wheel

__all__ = ["cli", "compiler", "compiler_for", "wheel"]
