"""The kubelet's gRPC protocols. `make protos` regenerates the `_pb2` modules from the `.proto` files."""
