"""One run of training as the callbacks see it: counts steps and hands out measurements."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_gradcb._backend import backend
from keras_gradcb._keras import optimizers
from keras_gradcb._keras.table import imported
from keras_gradcb._step.records import Measurement, Plan, Wants

_last_steps: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
# By optimizer. A GAN's critic, for one, is updated several times in a step.
_most_updates_in_a_step: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()

# The order in which members see a measurement, whatever their order in the user's list.
DECIDES, LOGS, WATCHES, MAY_RAISE = range(4)


class Member:
    """A callback's side of a run."""

    _turn = WATCHES
    _needs_fit = False
    _run: "Run"

    def _plan(self) -> Plan:
        return Plan()

    def _start(self) -> None:
        """Forgets earlier runs."""

    def _wants(self, step: int, first_in_epoch: bool) -> Wants:
        """What is needed from a step that has yet to run."""
        return Wants.BATCH if self._wants_batch() else Wants.NOTHING

    def _wants_batch(self) -> bool:
        return False

    def _on_batch(self, batch: Any) -> None:
        """Gets a wanted batch just before its step."""

    def _thresholds(self, optimizer_names: Sequence[str]) -> dict[str, float]:
        """Optimizer's name to the global norm at which the next step clips."""
        return {}

    def _observe(self, measurement: Measurement) -> None:
        """Gets every batch, also those that only add to a pending step."""

    def _observe_update(self, measurement: Measurement, before: dict[str, Any]) -> None:
        """Gets the weights from before a step that wanted them, once its update is made."""

    def _observe_scalar(self, tag: str, value: float, step: int) -> None:
        """Gets a value that another member found between steps."""

    def _report(self, measurement: Measurement) -> None:
        """Gets every completed step."""

    def _end_epoch(self) -> None:
        """Called after an epoch's last step."""

    def _finish(self) -> None:
        """Called when the run ends without an exception."""

    def _close(self) -> None:
        """Called when the run ends in any way that can be noticed, perhaps more than once."""


class Run:
    def __init__(self, model: Any, verbose: int | str = 0) -> None:
        self.model = model
        self.members: list[Member] = []
        self.step = 0
        self.epoch = 0
        self.latest_norm: float | None = None
        self._verbose = verbose
        self._first_counts: dict[Any, int] = {}  # Of updates, until the first step is numbered.
        self._held_messages: list[str] | None = None
        self._in_epoch = False
        self._batch = 0
        self._first_in_epoch = True
        self._norm_total, self._applied_steps = 0.0, 0
        self._last_rows = self._most_rows = self._pending_rows = 0.0
        self._weights: dict[int, Any] | None = None
        self._awaiting_update: Measurement | None = None

    def join(self, member: Member) -> None:
        if not any(member is other for other in self.members):
            self.members = sorted([*self.members, member], key=lambda m: m._turn)
        member._run = self
        member._start()

    def plan(self) -> Plan:
        plan = Plan()
        for member in self.members:
            plan |= member._plan()
        return plan

    def resume_counting(self, known_optimizers: Iterable[Any]) -> None:
        self._first_counts = {o: optimizers.count_updates(o) for o in known_optimizers}
        self._resume()

    def _resume(self) -> None:
        counts = self._first_counts.items()
        steps = [count // _most_updates_in_a_step.get(optimizer, 1) for optimizer, count in counts]
        self.step = max([_last_steps.get(self.model, 0), *steps])

    def begin_epoch(self, epoch: int) -> None:
        self._release_messages()
        self.epoch, self._batch, self._in_epoch, self._first_in_epoch = epoch, 0, True, True
        self._norm_total, self._applied_steps = 0.0, 0

    def end_epoch(self) -> float:
        """Returns the mean global norm of the epoch's applied steps."""
        self._in_epoch = False
        if self._verbose:
            # Keras has yet to finish this epoch's line.
            self._held_messages = []
        for member in self.members:
            member._end_epoch()
        return self._norm_total / self._applied_steps if self._applied_steps else math.nan

    def finish(self) -> None:
        self._in_epoch = False
        self._release_messages()
        try:
            for member in self.members:
                member._finish()
        finally:
            self.close()

    def close(self) -> None:
        self._weights = self._awaiting_update = None
        for member in self.members:
            member._close()

    def wants(self, ahead: int = 0) -> Wants:
        """What the members need from the pending step, or from one `ahead` of it."""
        step, first = self.step + 1 + ahead, self._first_in_epoch and not ahead
        wants = Wants.NOTHING
        for member in self.members:
            if more := member._wants(step, first):
                wants |= more
        return wants

    def offer_batch(self, batch: Any) -> None:
        backend().sync(self.model)
        for member in self.members:
            if member._wants_batch():
                member._on_batch(batch)

    def thresholds(self, optimizer_names: Sequence[str], size: int) -> np.ndarray:
        limits = np.full(size, np.inf, np.float32)
        for member in self.members:
            chosen = member._thresholds(optimizer_names)
            for slot, name in enumerate(optimizer_names):
                limits[slot] = min(limits[slot], chosen.get(name, np.inf))
        return limits

    def copy_weights(self) -> None:
        if self._weights is None:
            backend().sync(self.model)
            self._weights = {id(v): backend().copy(v) for v in self.model.trainable_weights}

    def record(
        self, measurements: Sequence[Measurement], after_logging: Callable[[], None] = lambda: None
    ) -> None:
        """Numbers a run of batches and shows them to every member."""
        for measurement in measurements:
            self._count(measurement)
        # All of them reach the log before any user code can raise.
        self._deliver(measurements, [m for m in self.members if m._turn <= LOGS], report=False)
        after_logging()
        self._deliver(measurements, [m for m in self.members if m._turn > LOGS], report=True)

    def _deliver(
        self, measurements: Sequence[Measurement], observers: list[Member], report: bool
    ) -> None:
        for measurement in measurements:
            if report and measurement.completes_step:
                for member in self.members:
                    member._report(measurement)
            for member in observers:
                member._observe(measurement)

    def finish_update(self, first_value: Callable[[Any], Any] = lambda variable: None) -> None:
        """Tells the members that wanted a step's weights that its update has been made."""
        measurement, weights = self._awaiting_update, self._weights
        if measurement is None or weights is None:
            return
        self._weights = self._awaiting_update = None
        backend().sync(self.model)
        before = {
            name: weights[id(variable)] if id(variable) in weights else first_value(variable)
            for name, variable in measurement.variables.items()
        }
        for member in self.members:
            member._observe_update(measurement, before)

    def _count(self, measurement: Measurement) -> None:
        rows = measurement.rows
        for optimizer, updates in measurement.repeated_updates.items():
            if updates > _most_updates_in_a_step.get(optimizer, 1):
                _most_updates_in_a_step[optimizer] = updates
                if self._first_counts:
                    self._resume()
        measurement.step = self.step + 1
        measurement.epoch, measurement.batch = self.epoch, self._batch
        measurement.first_in_epoch = self._first_in_epoch
        # The end of the data cannot always be known, but it shows as a drop from the full size.
        measurement.short = not self._pending_rows and rows < self._last_rows == self._most_rows
        self._last_rows, self._most_rows = rows, max(rows, self._most_rows)
        self._batch += 1
        if measurement.applied:
            self._pending_rows += rows
        if not measurement.completes_step:
            return
        measurement.rows, self._pending_rows = self._pending_rows, 0.0
        self.step = _last_steps[self.model] = measurement.step
        self._first_in_epoch, self._first_counts = False, {}
        self.latest_norm = measurement.global_norm
        if measurement.applied:
            self._norm_total += measurement.global_norm
            self._applied_steps += 1
        if self._weights is not None:
            self._awaiting_update = measurement

    def publish(self, tag: str, value: float) -> None:
        for member in self.members:
            member._observe_scalar(tag, value, self.step)

    def stop(self) -> None:
        self.model.stop_training = True

    def say(self, text: str) -> None:
        """Prints on a line of its own, in the first process only."""
        if self._held_messages is not None:
            self._held_messages.append(text)
        elif backend().is_first_process():
            bar_is_open = self._verbose in (1, "auto") and self._in_epoch and self._batch > 0
            imported("print_msg")("\n" + text if bar_is_open else text)

    def _release_messages(self) -> None:
        held, self._held_messages = self._held_messages or [], None
        for text in held:
            self.say(text)
