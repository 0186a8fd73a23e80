"""The Multi-Process Service. Its daemon and servers are real processes, whose state is kept here for them."""
