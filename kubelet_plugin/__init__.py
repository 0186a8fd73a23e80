"""What runs on a GPU node. Each part may import only those that are listed after it.

- `plugin` is the process's life, and `draining` is the chart's preStop command.
- `rpc` answers the kubelet, and `node` puts the rest together.
- `monitoring` serves metrics and probes.
- `prepare` gives a claim what it needs on the node. Start reading at `prepare.preparer`.
- `limits` holds each container to its share, when the `hook` reports that it starts.
- `publish` keeps the node's ResourceSlices true.
- `mps` runs NVIDIA's Multi-Process Service.
- `claims` plans shares and remembers them, and `devices` knows the GPUs.
- `events` and `records` are what the node reports and stores, and `host` is the machine itself.
- `settings` has the options, and `metrics` the counters and timers that any part may update.

docs/architecture.md follows a claim to its limit, and lists the threads and the order of the locks.
"""

import dra_driver  # noqa: F401 - it serves this package's released import paths
