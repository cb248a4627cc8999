"""Set a project up: a first matrix, lock, noxfile and workflow."""
