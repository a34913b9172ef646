"""Healthy and broken architectures on scikit-learn's data. Their faults are model-labelled."""

from .development import DEVELOPMENT
from .held_out import HELD_OUT

COLLECTIONS = {"Development": DEVELOPMENT, "Held out": HELD_OUT}
