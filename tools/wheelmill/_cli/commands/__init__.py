"""One module for each command, with `configure(parser)` and `run(args) -> exit code`."""
