"""The node: discovery, slices, prepare, CDI, memory limits and MPS."""
