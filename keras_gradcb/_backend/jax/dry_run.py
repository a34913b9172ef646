"""JAX's train step without its update."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from keras_gradcb._backend.jax.step import compiled_body, read_state
from keras_gradcb._backend.protocol import Settings
from keras_gradcb._keras import internals
from keras_gradcb._step import Batch, InstrumentedStep, StepOutputs


def batches(adapter: Any) -> Iterable[Batch]:
    return (jax.tree.map(jax.device_put, batch) for batch in adapter.get_jax_iterator())


def make_dry_run(
    step: InstrumentedStep, batch: Batch, training: bool, compiled: bool
) -> Callable[[Batch, Settings], StepOutputs]:
    model = step.model
    spare = internals.spare_loss(model)
    with internals.shadowed(model, **spare):
        internals.build_symbolically(model, batch)
        state = list(read_state(model))
    run_step = compiled_body(step)

    def carried(state: Any, data: Any) -> tuple[Any, Any]:
        with internals.shadowed(model, **spare):
            outputs, state = run_step(tuple(map(list, state)), data)
        return outputs, state[1]

    function = jax.jit(carried) if compiled and not model.run_eagerly else carried

    def run(batch: Batch, settings: Settings) -> StepOutputs:
        # Seeds and recurrent state go on from batch to batch, but never reach the model.
        outputs, state[1] = function(state, (batch, settings))
        return step.unpack(outputs)

    return run
