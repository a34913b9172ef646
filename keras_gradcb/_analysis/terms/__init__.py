"""Splits a step's gradient by the terms of its loss.

`gates` finds the terms, including those that users mark with `marks.loss_term`. `split` measures
each one's gradient, `balance` compares them and suggests weights, with `compile_line` to write
those as code, and `result` shows it all to the user.
"""
