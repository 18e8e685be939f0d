"""The chain: the contract's client, its history, and the local chain."""
