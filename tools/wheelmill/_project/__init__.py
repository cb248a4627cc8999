"""What a user writes: the matrix, each package's own files, and its sources."""
