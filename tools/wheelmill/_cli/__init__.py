"""The command line: flags in, text out. It is the only layer that prints and exits."""

from wheelmill._cli.app import main

__all__ = ["main"]
