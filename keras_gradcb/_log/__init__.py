"""The TensorBoard event log."""
