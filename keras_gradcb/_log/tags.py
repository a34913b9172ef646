"""The tags that are both written and read back. Stored logs depend on them."""

GLOBAL_NORM, NONFINITE = "gradients/global_norm", "gradients/nonfinite"
NORM = "gradient_norm/"  # Followed by a variable's name.
# TensorBoard shows its groups in alphabetical order, so the underscore puts these first.
LOSS, RATE, PEAK = "_overview/loss", "_overview/learning_rate", "_overview/peak_norm"
LAYERS, EVENTS = "_overview/layers", "_overview/events"
EPOCH = "gradients/epoch"  # On each epoch's last step: its number, counted from 0.
HISTORY = "epoch/"  # Followed by a key of Keras' epoch logs.
# The norm of the last trainable weight at each epoch's end and at the fit's. By these, a model that
# is loaded from a checkpoint finds its run.
FINGERPRINT, LAST_FINGERPRINT = "gradients/last_weight_norm", "gradients/last_weight_norm_at_end"
