"""What the node and the cluster agree on: names, sizes, claim configuration and Kubernetes access."""
