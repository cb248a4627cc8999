"""Each command has `configure(parser)`, and `run(args)`, which says whether all was well."""
