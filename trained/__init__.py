"""What to do with a trained model: export it, predict with it, personalise it."""
