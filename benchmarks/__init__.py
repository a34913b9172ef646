"""The benchmarks behind the figures in the docs. `make bench` runs them.

`diagnosis` is a package, run as `python -m benchmarks.diagnosis`. The others are scripts, whose
docstrings give their commands.
"""
