"""Bring a project's files here, and make its sdist."""
