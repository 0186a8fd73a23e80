"""NVIDIA's Multi-Process Service: one daemon a node, its supervisor, and the plugin's use of it."""
