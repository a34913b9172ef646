"""What reading ahead gains on JAX: `KERAS_BACKEND=jax python benchmarks/slow_data.py`."""

import statistics
import time

import keras
from workloads import WORKLOADS

import keras_gradcb as gradcb

ROUNDS = 7
SECONDS_A_BATCH = 0.01


class SlowData(keras.utils.PyDataset):
    """Waits for each batch, as for a disk or a network."""

    num_batches = 60

    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def __getitem__(self, index):
        time.sleep(SECONDS_A_BATCH)
        return self.batch


if __name__ == "__main__":
    workload = WORKLOADS["mlp"]()
    data = SlowData(workload.data(1))
    # Nothing is read ahead of a user's batch hook.
    hook = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: None)
    contenders = {
        "plain": [],
        "reading ahead": [gradcb.GradientNaNCheck()],
        "not reading ahead": [gradcb.GradientNaNCheck(), hook],
    }
    times = {label: [] for label in contenders}
    for _ in range(1 + ROUNDS):
        for label, callbacks in contenders.items():
            start = time.perf_counter()
            workload.model.fit(data, verbose=0, callbacks=callbacks)
            times[label].append(time.perf_counter() - start)
    plain = times.pop("plain")[1:]  # The first round only warms up.
    for label, seconds in times.items():
        ratios = [ours / base for ours, base in zip(seconds[1:], plain, strict=True)]
        print(f"{label}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
