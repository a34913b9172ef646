"""One of two processes that train together on loopback: `two_processes.py RANK PORT FOLDER`."""

import contextlib
import json
import os
import sys

rank, port, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]

if os.environ["KERAS_BACKEND"] == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        rank,
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )
else:
    import torch

    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

import keras
import numpy as np
from helpers import BACKEND, BATCH, Recorder, data, dense_model, fit, values
from recovery_helpers import Preempt, Preempted, ScaleWeights

import keras_gradcb as gradcb

if BACKEND == "jax":
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))


class SumsItself(keras.Model):
    def train_step(self, batch):
        self.zero_grad()
        loss = ((self(batch[0]) - batch[1]) ** 2).mean()
        loss.backward()
        gradients = [weight.value.grad for weight in self.trainable_weights]
        for gradient in gradients:
            torch.distributed.all_reduce(gradient)
        torch.distributed.all_gather([loss.detach().clone() for _ in range(2)], loss.detach())
        torch.distributed.barrier()
        self.optimizer.apply([gradient / 2 for gradient in gradients], self.trainable_weights)
        return {"loss": loss.detach()}


def replay_log_of_zero(cls):
    """The second process alone meets log(0), and so replays its batch more often."""
    inputs = keras.Input((3,))
    logarithm = keras.layers.Lambda(keras.ops.log, name="log")(inputs)
    model = cls(inputs, keras.layers.Dense(1, kernel_initializer="ones")(logarithm))
    model.compile("sgd", "mse")
    x, y = np.ones((2, 3), "float32"), np.ones((2, 1), "float32")
    if rank == 0:
        bias_gradient = list(gradcb.compute_gradients(model, x, y).values())[1]
        assert bias_gradient == [-2], "one process can look alone, at its own batch"
    x[1, 0] = 1 - rank
    try:
        fit(model, x, y, gradcb.GradientNaNCheck())
    except gradcb.NonFiniteGradientError as error:
        total = torch.tensor(rank + 1.0)
        torch.distributed.all_reduce(total)
        assert total == 3, "the processes are still in step"
        return str(error)


def own_half(*arrays):
    return [a.reshape(-1, 2, 2, a.shape[-1])[:, rank].reshape(-1, a.shape[-1]) for a in arrays]


def recover():
    x, y = data(8)
    y[2 * BATCH + 3] = -9999

    def run(*others):
        model, recovery = dense_model(), gradcb.GradientRecovery(verbose=0)
        backup = gradcb.GradientBackupAndRestore(f"{folder}/backup")
        fit(model, *own_half(x, y), recovery, backup, *others, batch_size=2, epochs=2)
        incidents = [[i.step, i.action] for i in recovery.incidents]
        weights = [weight.tolist() for weight in values(model.weights)]
        return {"incidents": incidents, "rows": recovery.incidents[1].rows, "weights": weights}

    with contextlib.suppress(Preempted):
        run(Preempt(10))
    return run(ScaleWeights(12))


x, y = data(6)
x[BATCH + 3] = np.nan  # In the second process's half.
x, y = own_half(x, y)

model, recorder = dense_model(), Recorder(1)
check, stopping = gradcb.GradientNaNCheck("skip"), gradcb.GradientNormStopping(1e9, patience=4)
fit(model, x, y, recorder, check, stopping, gradcb.GradientTensorBoard(folder), batch_size=2)
result = {
    "norms": recorder.column("global_norm"),
    "skipped": check.skipped_steps,
    "stopped": stopping.stopped_step,
    "weights": [weight.tolist() for weight in values(model.weights)],
}
try:
    fit(model, x, y, gradcb.GradientNaNCheck(), batch_size=2)
except gradcb.NonFiniteGradientError as error:
    result["raised"] = error.step
result["recovery"] = recover()
own_backup = gradcb.GradientBackupAndRestore(f"{folder}/own_{rank}", delete_checkpoint=False)
fit(model, *own_half(*data(2)), own_backup, batch_size=2)
try:  # Only the first process has written one.
    fit(model, *own_half(*data(2)), own_backup, batch_size=2, epochs=2)
except RuntimeError as error:
    result["disagreement"] = str(error)
if BACKEND == "torch":
    result["replays"] = list(map(replay_log_of_zero, [keras.Model, SumsItself]))
with open(f"{folder}/{rank}.json", "w") as file:
    json.dump(result, file)
if BACKEND == "torch":
    torch.distributed.destroy_process_group()
