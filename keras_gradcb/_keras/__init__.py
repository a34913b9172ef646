"""All reliance on private names and patched methods, and what Keras' optimizers do."""
