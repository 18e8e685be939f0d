"""Private federated learning with contribution scores and pay on a ledger that anyone can audit."""
