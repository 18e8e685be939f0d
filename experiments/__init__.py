"""Incentive experiments: one file in, a report out."""
