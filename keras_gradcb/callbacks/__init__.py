"""One callback a file. Import them from `keras_gradcb`."""
