"""The roles: owner, peer, aggregator, auditor and reader of the ledger."""
