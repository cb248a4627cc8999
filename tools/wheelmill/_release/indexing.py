"""`wheelmill index`."""

from wheelmill._index.site import index

__all__ = ["index"]
