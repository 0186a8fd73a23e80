"""What runs twice in a cluster. Each part may import only those that are listed after it.

- `app` puts the features together and runs them.
- The features: `guard`, `budget`, `tiers`, `room`, `resize`, `reasons`, `usage`, `validation`, `advice` and
  `translation`. Each is a `component.Part` of webhooks, watches and chores. None imports another, except that
  `advice` reads pods as `translation` does.
- `component` defines a `Part`, the settings, and what the features share.
- `cluster` is what the features know of the cluster, and `serving` is how admission works.
"""

import dra_driver  # noqa: F401 - it serves this package's released import paths
