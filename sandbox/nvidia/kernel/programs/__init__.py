"""The command lines in the driver root. Each runs here, on behalf of a thin process (native/program.c)."""
