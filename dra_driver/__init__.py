"""What every part agrees on. Nothing here knows of the node, the controller or the command line.

- The vocabulary: `names`, `sizes`, `durations`, `fraction_config`, `sharing`, `policy`.
- One reader for each thing: `devices` for slices, `shares` for allocations, `cel` for selectors.
- One model of the cluster, with the search for a fit: `cluster`.
- The API server: `kube`, `watching`, `leases`. Logs and traces: `logs`, `tracing`.
"""

from dra_driver import moved

moved.install()
