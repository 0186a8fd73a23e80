"""Each module here is one subcommand, and exposes it as `command`."""
