"""What every feature knows of the cluster: its GPUs, classes, policy and gates, and how fresh that is.

These are the controller's live copies. The frozen snapshot and the fit search are in `dra_driver.cluster`.
"""
