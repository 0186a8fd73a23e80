"""The command line: one module a subcommand under `commands`, imported only when it runs."""
