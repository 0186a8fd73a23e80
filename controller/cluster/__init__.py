"""What every feature knows of the cluster: its GPUs, classes, policy and gates, and how fresh that is."""
