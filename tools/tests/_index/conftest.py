from helpers.compiling import compiler, compiler_for
from helpers.releases import wheels
from helpers.servers import serve
from helpers.wheelcraft import cli

__all__ = ["cli", "compiler", "compiler_for", "serve", "wheels"]
