"""The command line. `commands` has one module for each subcommand, imported only when it runs.

`cluster` fetches, `explain`, `doctor`, `selftest` and `nodecheck` reason, and `output` draws.
"""

import dra_driver  # noqa: F401 - it serves this package's released import paths
