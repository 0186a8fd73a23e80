"""Makes room for pods that wait: holds it, evicts for it, and hands it over. `dra_driver.room` plans it.

Start at `engine`, which runs in the leader alone and decides whom to plan for. `progress` takes each hold
from there to its end, with `hold_store`, `allocations` and `reports` making the writes. `webhook` runs in
every replica, and keeps other pods out of held room.
"""
