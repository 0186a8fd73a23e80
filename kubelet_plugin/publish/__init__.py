"""What the node tells the scheduler. `reconciler` decides that, and `publisher` writes the `slices`.

It follows the policy (`reconfigure`) and the GPUs' `health`, and says why a GPU is `withheld`.
"""
