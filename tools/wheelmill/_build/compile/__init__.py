"""Run a project's build backend with our compilers, and learn what it did."""
