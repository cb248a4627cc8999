"""This folder is copied beside a built package, and runs with that package's Python and Triton.

It may not import the rest of wheelmill.
"""
