"""Tasks, training, aggregation and scoring: tensors in, tensors out."""
