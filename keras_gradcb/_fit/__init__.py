"""Joins a `fit`, and passes requests and results between the callbacks and the step."""
