"""GPU-memory budgets: refuses the claim that would take its namespace over, and wakes its pod later."""
