"""Statistics of tensors and of series."""
