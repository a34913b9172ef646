"""The instrumented step, written once for all backends."""
