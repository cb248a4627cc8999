"""Code that runs inside a build, from a copy of this folder.

It has the build's Python, which may be the oldest that wheels support, and nothing of wheelmill's.
"""
