"""From a compiled wheel to a file in dist/: repair, stamp and gate."""
