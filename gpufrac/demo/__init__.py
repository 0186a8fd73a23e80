"""`gpufrac demo`: runs the examples in a sandbox, and shows what the cluster says became of them."""
