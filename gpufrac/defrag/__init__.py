"""`gpufrac defrag`. `view` prints the plans of `dra_driver.room`, and `apply` has one carried out."""
