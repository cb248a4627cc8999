"""Why a launch cannot be precompiled."""


class RefusalError(Exception):
    """Its text follows "since"."""
