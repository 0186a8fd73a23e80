"""A real one-node cluster in private namespaces, on a simulated NVIDIA driver."""
