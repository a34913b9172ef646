"""One pass over a dataset that measures its gradients and trains nothing."""
