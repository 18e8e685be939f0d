"""Raft, and the state machine by which replicas agree on a round."""
