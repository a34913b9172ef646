"""TensorFlow's own state, and undoing what a skipped step wrote."""

import contextlib
import functools
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_gradcb._keras import Handlers, imported, internals, patched_names, patches, private
from keras_gradcb._step import Flag, InstrumentedStep, ModelState, NativeState, Tensor, WrittenState


def native_state(layer: keras.Layer) -> Iterator[NativeState]:
    for name, item in internals.attributes(layer, (tf.Variable, tf.Module, tf.random.Generator)):
        if name.startswith("_self_"):  # TensorFlow's own index of the attributes.
            continue
        path = f"{layer.path or layer.name}/{name}"
        if isinstance(item, tf.random.Generator):
            yield NativeState("seeds", path, item.state)
        elif isinstance(item, tf.Module):
            yield from (NativeState("weights", f"{path}/{v.name}", v) for v in item.variables)
        else:
            yield NativeState("weights", path, item)


@contextlib.contextmanager
def separate_random_stream() -> Iterator[None]:
    """Has `tf.random` draw from other seeds.

    Each pair of seeds has a cached kernel that counts its draws, out of our reach. So drawing from
    the real stream and rewinding it would still change the numbers that come later.
    """
    eager = imported("context")()
    seed = private(eager, "_seed")
    generator = random.Random(None if seed is None else f"apart from {seed}")
    if seed is None:
        vars(eager).setdefault("_rng", generator)  # TensorFlow makes it with the first seed.
    with internals.shadowed(eager, _seed=generator.getrandbits(31), _rng=generator):
        yield


def _mark_random_stream() -> Callable[[], None]:
    """Returns a function that rewinds the seeds that eager `tf.random` ops are given."""
    eager = imported("context")()
    if private(eager, "_seed") is None:
        return lambda: None
    state = private(eager, "_rng").getstate()

    def rewind() -> None:
        private(eager, "_rng").setstate(state)
        eager.clear_kernel_cache()

    return rewind


def _copies(variable: keras.Variable) -> Sequence[Any]:
    """A `tf.Variable` on each replica."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


class TensorFlowRollback:
    """The state to restore if this step is skipped, on all replicas.

    What any step writes is read at the start. Weights are read just before the step first writes
    them itself, so a step that leaves them to its optimizer holds no second copy. Under XLA the
    same goes for integers.
    """

    def __init__(self, step: InstrumentedStep) -> None:
        self._step = step
        self._graph = step.ops.scope()
        self._before: dict[int, tuple[Any, Tensor]] = {}
        self._state: ModelState | None = ModelState(step.ops, step.model)
        seeds = set(map(id, self._state.seeds))
        for variable in step.always_saved(self._state):
            # An int32 variable lives on the CPU, where XLA for a GPU cannot read it.
            if not step.is_compiled or "int" not in variable.dtype or id(variable) in seeds:
                self._save(variable.value)
        rewinds = step.plan.rewinds_seeds and tf.executing_eagerly()
        self._rewind = _mark_random_stream() if rewinds else lambda: None

    def handlers(self) -> Handlers:
        """Patches that save each variable just before the step writes it.

        Under `outermost_only`, intercepting `build` keeps the writes inside it from being saved.
        What it assigns, such as pretrained values, must not be undone with the batch.
        """

        def write(original: Callable, variable: Any, *args: Any, **kwargs: Any) -> Any:
            self._save(variable)
            return original(variable, *args, **kwargs)

        writers = dict.fromkeys(_writing_methods(), write)
        return {**writers, (keras.Layer, "_maybe_build"): operator.call}

    def _save(self, variable: keras.Variable) -> None:
        for copy in _copies(variable):
            if id(copy) not in self._before:
                # A value that is read inside a `cond` or a loop could not be used outside.
                nested = self._graph is not None and self._step.ops.scope() != self._graph
                with self._graph.as_default() if nested else contextlib.nullcontext():
                    self._before[id(copy)] = copy, copy.read_value()

    def note_new_variable(self) -> None:
        self._state = None

    def read(self) -> WrittenState:
        """The saved variables, with their old and current values."""
        state, entries = self._current_state(), []
        for variable in [*state.forward, *state.weights]:
            if saved := self._saved(variable):
                after = [copy.read_value() for copy, _ in saved]
                entries.append((variable, [value for _, value in saved], after))
        return entries

    def restore(self, where: Flag = None) -> None:
        """Restores the saved variables, or only if `where` holds, which needs no `cond`."""
        state = self._current_state()
        written = self._step.always_saved(state) + state.weights + state.optimizer_variables
        for variable in written:
            for copy, value in self._saved(variable):
                if where is not None:
                    with tf.device(copy.device):
                        value = tf.where(where, value, copy.read_value())
                # `assign` on a replica's copy is only allowed through the strategy.
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)
        self._rewind()

    def _current_state(self) -> ModelState:
        self._state = self._state or ModelState(self._step.ops, self._step.model)
        return self._state

    def _saved(self, variable: keras.Variable) -> list[tuple[Any, Tensor]]:
        return [self._before[id(c)] for c in _copies(variable.value) if id(c) in self._before]


@functools.cache
def _writing_methods() -> list[patches.Patch]:
    names = [*patched_names("tensorflow.Variable"), "_strided_slice_assign"]  # In subclasses only.
    return [patch for name in names for patch in patches.overriders(tf.Variable, name)]
