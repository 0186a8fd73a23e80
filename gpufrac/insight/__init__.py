"""`status`, `top` and `explain`: read the cluster into `dra_driver.cluster`'s model, then tell of it."""
