"""The mode guard: refuses an allocation that would put two compute modes on one GPU.

Start at `webhook`, which first asks the tiers and the budgets. `rules` decides, and `ledgers` keeps each
node's approvals in a Lease. `requeue` and `finalizer` make up for what schedulers leave undone.
"""
