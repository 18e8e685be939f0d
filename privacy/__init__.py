"""Record-level differential privacy: DP-SGD, its accountant and the budget."""
