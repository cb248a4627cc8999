"""A model of the dynamic loader: what importing a package loads, and what it fails to find."""
