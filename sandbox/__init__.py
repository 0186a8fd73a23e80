"""A real cluster in private namespaces, on a simulated NVIDIA driver."""
