"""Joins a `fit`: runs the instrumented step in place of Keras' own, one call at a time."""

import math
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from keras_gradcb._backend import backend, internals, optimizers
from keras_gradcb._backend.lookahead import Lookahead, may_change_data
from keras_gradcb._backend.protocol import Group, Outcome
from keras_gradcb._backend.step import MOST_CLIPPED_OPTIMIZERS
from keras_gradcb._backend.watcher import NO_GRADIENTS, Watcher
from keras_gradcb._interrupts import DeferredInterrupt
from keras_gradcb._records import Wants
from keras_gradcb._run import Member, Run

# By `id(model)`. The callbacks own the hook, and the hook owns the model.
_forming: "weakref.WeakValueDictionary[int, Hook]" = weakref.WeakValueDictionary()


def join(member: Member, model: Any, params: dict | None) -> "Hook":
    """The one hook that all of a fit's callbacks share. Keras gives them the same `params`."""
    hook = _forming.get(id(model))
    if hook is None or hook.params is not params:
        hook = _forming[id(model)] = Hook(model, params)
    hook.first = hook.first or member
    hook.last = member
    hook.run.join(member)
    return hook


class _OneShot:
    """Stands in for `model.train_function` until its first call, which puts Keras' own back.

    `fit` skips `on_train_end` after an exception, so nothing may wait for that to clean up.
    """

    def __init__(self, model: Any, train: Callable[..., Any]) -> None:
        self.original = _disarm(model)
        self._model = model
        self._train = train
        self._fit = _current_fit(model)
        vars(model)["train_function"] = self

    def __call__(self, *args: Any) -> Any:
        _disarm(self._model)
        # Another callback may have raised since, and ended the fit that this was meant for.
        caller = sys._getframe(1).f_code.co_name
        stale = _current_fit(self._model) is not self._fit or caller == "train_on_batch"
        return (self.original if stale else self._train)(*args)


def _current_fit(model: Any) -> Any:
    return getattr(getattr(model, "history", None), "params", None)


def _disarm(model: Any) -> Any:
    if isinstance(model.train_function, _OneShot):
        vars(model)["train_function"] = model.train_function.original
    return model.train_function


class Hook:
    def __init__(self, model: Any, params: dict | None) -> None:
        self.params = params
        self.run = Run(model, verbose=(params or {}).get("verbose", 0))
        self.first: Member | None = None
        self.last: Member | None = None
        self._model = model
        self._keras_function: Any = None
        self._good_logs: Any = None
        self._batches = 0
        self._seen_gradients = False
        self._update_counts: dict[Any, int] = {}
        callbacks = internals.calling_callback_list() if backend().is_asynchronous else None
        self._reads_ahead = callbacks is not None and not may_change_data(callbacks)
        self._lookahead: Lookahead | None = None
        self._last_in_epoch = False

    def begin_epoch(self, epoch: int) -> None:
        self._stop_forming()
        self._good_logs = None
        self.run.begin_epoch(epoch)

    def arm(self, batch: int) -> None:
        steps = (self.params or {}).get("steps") or math.inf
        self._last_in_epoch = batch + self._model.steps_per_execution >= steps
        if _disarm(self._model) is not self._keras_function or self._keras_function is None:
            self._instrument()
        _OneShot(self._model, self._train)

    def add_batch_logs(self, logs: dict | None) -> None:
        if logs is not None and self.run.latest_norm is not None:
            logs["gradient_norm"] = self.run.latest_norm

    def end_epoch(self, logs: dict | None) -> None:
        _disarm(self._model)
        self._lookahead = None
        self._check_for_unseen_updates()
        mean_norm = self.run.end_epoch()
        if logs is not None and self._model.trainable_weights:
            logs["gradient_norm"] = mean_norm

    def finish(self) -> None:
        self._stop_forming()
        self.run.finish()
        if self._batches and not self._seen_gradients and self._model.trainable_weights:
            raise RuntimeError(NO_GRADIENTS)

    def _stop_forming(self) -> None:
        if _forming.get(id(self._model)) is self:
            del _forming[id(self._model)]

    def _instrument(self) -> None:
        """Runs at the first batch, after `BackupAndRestore` has loaded its checkpoint."""
        model, plan = self._model, self.run.plan()
        backend().sync(model)
        model.make_train_function()
        self._keras_function = model.train_function
        # Kept on Keras' own function, so that it goes when that does: with `compile` or the model.
        cache = vars(self._keras_function).setdefault("_gradcb_steps", {})
        if plan not in cache:
            watcher = Watcher(backend(), model, plan)
            cache[plan] = watcher, backend().make_runner(watcher)
        self._watcher, self._open_group = cache[plan]
        known = optimizers.optimizers_of(model)
        self._update_counts = {o: optimizers.count_updates(o) for o in known}
        self.run.resume_counting(known)

    def _train(self, *args: Any) -> Any:
        if self._reads_ahead:
            args = (*args[:-1], self._looking_ahead(args[-1]))
        try:
            group = self._open_group(*args)
            return group.result(self._run_group(group))
        except StopIteration:
            raise
        except BaseException:
            self.run.close()
            raise

    def _looking_ahead(self, iterator: Any) -> Lookahead:
        if self._lookahead is None or self._lookahead.source is not iterator:
            self._lookahead = Lookahead(iterator)
        # Epoch hooks may change the data, so they come before the next batch is read.
        self._lookahead.allowed = not self._last_in_epoch
        return self._lookahead

    def _run_group(self, group: Group) -> Any:
        size = remaining = self._model.steps_per_execution
        while remaining:
            wants = self.run.wants()
            count = 1
            if group.can_fuse and not wants and self._seen_gradients:
                while count < remaining and not self.run.wants(ahead=count):
                    count += 1
            try:
                outcomes = (
                    self._run_fused(group, count) if count > 1 else self._run_one(group, wants)
                )
            except _OutOfData:
                if remaining == size:
                    raise StopIteration from None
                break
            remaining -= len(outcomes)
            if outcomes[-1].bad and self._model.stop_training:
                break
        return self._good_logs

    def _run_fused(self, group: Group, count: int) -> list[Outcome]:
        with DeferredInterrupt():
            outcomes = group.run_fused(count)
            if not outcomes:
                raise _OutOfData
            self._record(group, outcomes)
        return outcomes

    def _run_one(self, group: Group, wants: Wants) -> list[Outcome]:
        try:
            batch = group.next_batch()
        except StopIteration:
            raise _OutOfData from None
        controls = None
        if self._watcher.plan.clip:
            controls = self.run.thresholds(
                self._watcher.optimizer_names.names, MOST_CLIPPED_OPTIMIZERS
            )
        if wants:
            if wants & Wants.BATCH:
                self.run.offer_batch(group.whole(batch))
            if wants & Wants.WEIGHTS:
                group.prepare(batch, controls)
                self.run.copy_weights()
        # An eager step may use its optimizer on some batches only, so one without is no error yet.
        undecided = not self._seen_gradients and self._watcher.custom_step and group.is_eager
        fingerprint = self._fingerprint() if undecided else None
        with DeferredInterrupt():
            outcome = group.run(batch, controls)
            if not wants & Wants.GRADIENTS:
                outcome.gradients = ()
            if not outcome.layout.sites:
                self._check_step_without_gradients(fingerprint)
            self._record(group, [outcome])
        return [outcome]

    def _record(self, group: Group, outcomes: list[Outcome]) -> None:
        last = outcomes[-1]
        measurements = [self._watcher.measure(outcome) for outcome in outcomes]
        if last.bad:
            measurements[-1].data = group.whole(last.batch)
            self._good_logs = self._logs_without(last.logs)
        else:
            self._good_logs = last.logs
        self._batches += len(outcomes)
        self._seen_gradients |= bool(last.layout.sites)
        self.run.record(measurements, lambda: self.run.finish_update(group.first_value))

    def _logs_without(self, bad_logs: Any) -> Any:
        """The logs as they stand once a bad batch is taken back."""
        if not isinstance(bad_logs, dict):
            return bad_logs
        backend().sync(self._model)
        current = dict(self._good_logs or {})
        for metric in self._model.metrics:
            if metric.variables:
                result = metric.result()
                current.update(result if isinstance(result, dict) else {metric.name: result})
        return {key: current[key] for key in bad_logs if key in current}

    def _fingerprint(self) -> list[float]:
        backend().sync(self._model)
        weights = [backend().as_gradient(v) for v in self._model.trainable_weights]
        sums = backend().sums_of_squares(weights) if weights else []
        return [float(backend().to_numpy(value)) for value in sums]

    def _check_step_without_gradients(self, fingerprint: list[float] | None) -> None:
        if not self._model.trainable_weights:
            if not self._batches:
                warnings.warn(
                    "The model has no trainable weights, so there are no gradients to watch.",
                    stacklevel=2,
                )
        elif fingerprint and any(
            old != new and not math.isnan(old)
            for old, new in zip(fingerprint, self._fingerprint(), strict=False)
        ):
            raise RuntimeError(NO_GRADIENTS)

    def _check_for_unseen_updates(self) -> None:
        if not self._batches:
            return
        used = self._watcher.optimizer_names.optimizers
        seen = [inner for optimizer in used for inner in optimizers.innermost(optimizer)]
        for optimizer, count in self._update_counts.items():
            unseen = not any(inner in seen for inner in optimizers.innermost(optimizer))
            if unseen and optimizers.count_updates(optimizer) > count:
                self.run.close()
                raise RuntimeError(
                    f"The optimizer '{optimizer.name}' made updates whose gradients could not be "
                    "seen. This happens when `train_step` calls a concrete function, or an "
                    "`apply` that was stored beforehand. Call `optimizer.apply` in the step itself."
                )


class _OutOfData(Exception):
    """Unlike `StopIteration`, this cannot come from a user's code."""
