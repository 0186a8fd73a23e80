"""Resizes running containers, as their pods' annotations ask. Only the leader does.

Start at `resizer`, which takes one pod a step on. `sizes` decides on the new size, and `top_up_store` books
and releases it. Whether there is room and budget is the guard's decision, as for any allocation.
"""
