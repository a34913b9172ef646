"""Joins a `fit`: runs the instrumented step in place of Keras' own, one call at a time."""

import warnings
import weakref
from typing import Any

from keras_gradcb._backend import backend
from keras_gradcb._backend.lookahead import Lookahead, may_change_data
from keras_gradcb._backend.protocol import Execution, Runner, StepOutputs
from keras_gradcb._fit import stand_ins
from keras_gradcb._fit.interrupts import DeferredInterrupt
from keras_gradcb._fit.logs import FitLogs
from keras_gradcb._fit.run import Member, Run
from keras_gradcb._fit.unseen import UnseenUpdates
from keras_gradcb._keras import internals, optimizers
from keras_gradcb._keras.table import private
from keras_gradcb._step.examine import MOST_CLIPPED_OPTIMIZERS
from keras_gradcb._step.instrumented import InstrumentedStep
from keras_gradcb._step.records import Wants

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


class Hook:
    def __init__(self, model: Any, params: dict | None) -> None:
        self.params = params
        self.run = Run(model, verbose=(params or {}).get("verbose", 0))
        self.first: Member | None = None
        self.last: Member | None = None
        self._model = model
        self._logs = FitLogs(model)
        self._unseen = UnseenUpdates(model)
        self._keras_function: Any = None
        self._runner: Runner
        self._armed_batch: int | None = None
        self._is_first_step = True
        # Read from the `fit` itself: a list that the user made may have no `params`, or lie
        # inside another.
        callbacks, epochs = internals.running_fit(model)
        self._epochs = (lambda: None) if epochs is None else weakref.ref(epochs)
        self._reads_ahead = (
            backend().is_asynchronous and epochs is not None and not may_change_data(callbacks)
        )
        self._lookahead: Lookahead | None = None

    def begin_epoch(self, epoch: int) -> None:
        self._stop_forming()
        self.run.begin_epoch(epoch)

    def arm(self, batch: int) -> None:
        if self._armed_batch != batch:
            self._check_step_was_ours()
        model = self._model
        stand_ins.disarm(model)
        if model.train_function is not self._keras_function or self._keras_function is None:
            self._follow_keras_function()
        self._armed_batch = batch
        stand_ins.arm(model, self._train, self._arm_again)

    def add_batch_logs(self, logs: dict | None) -> None:
        if logs is not None and self.run.latest_norm is not None:
            logs["gradient_norm"] = self.run.latest_norm

    def end_epoch(self, logs: dict | None) -> None:
        self._check_step_was_ours()
        self._logs.end_epoch()
        self._lookahead = None
        mean_norm = self.run.end_epoch()
        if logs is not None and self._model.trainable_weights:
            logs["gradient_norm"] = mean_norm

    def finish(self) -> None:
        self._stop_forming()
        self.run.finish()
        self._unseen.check_fit()

    def _stop_forming(self) -> None:
        if _forming.get(id(self._model)) is self:
            del _forming[id(self._model)]

    def _arm_again(self) -> None:
        # Another callback may have raised since, and ended the fit that this was meant for.
        _, epochs = internals.running_fit(self._model)
        if epochs is not None and epochs is self._epochs() and self._armed_batch is not None:
            self.arm(self._armed_batch)

    def _check_step_was_ours(self) -> None:
        if self._armed_batch is not None:
            stand_ins.disarm(self._model)
            self.run.close()
            raise RuntimeError(
                f"Batch {self._armed_batch} of epoch {self.run.epoch + 1} was trained without the "
                "gradient callbacks, so it was neither measured nor checked. A callback that "
                "changes the step must call `make_train_function(force=True)`, and not set "
                "`train_function`. In a loop of your own, use `GradientMonitor`."
            )

    def _follow_keras_function(self) -> None:
        """Runs at the first batch, after `BackupAndRestore` has loaded its checkpoint, and again
        whenever a callback has made a new `train_function`."""
        model = self._model
        backend().sync(model)
        model.make_train_function()
        if self._keras_function is None:
            held = optimizers.optimizers_of(model)
            # Keras' own step uses only the compiled one. Any other is a callback's.
            is_custom = internals.has_custom_step(model)
            self.run.resume_counting(o for o in held if is_custom or o is model.optimizer)
        self._keras_function = model.train_function
        self._instrument()
        if not self._runner.calls_train_function and internals.is_assigned_function(model):
            warnings.warn(
                "`model.train_function` was assigned by hand. The gradient callbacks run "
                "`train_step` in its place, so it is not called. Override `train_step` instead.",
                stacklevel=2,
            )

    def _instrument(self) -> None:
        model, plan = self._model, self.run.plan()
        # Kept on Keras' own function, so that it goes when that does: with `compile` or the model.
        cache = vars(self._keras_function).setdefault("_gradcb_steps", {})
        if plan not in cache:
            watcher = InstrumentedStep(backend(), model, plan)
            if not self._is_first_step:
                watcher.take_over_optimizers(self._runner.watcher)
            cache[plan] = backend().make_runner(watcher)
        self._runner = cache[plan]
        self._unseen.follow(self._runner.watcher)

    def _train(self, *args: Any) -> Any:
        if self._reads_ahead:
            args = (*args[:-1], self._looking_ahead(args[-1]))
        self._armed_batch = None
        try:
            execution = backend().open_execution(self._runner, *args)
            self._run_execution(execution)
            return execution.result(self._logs.for_batch())
        except StopIteration:
            raise
        except BaseException:
            self._logs.end_epoch()
            self.run.close()
            raise

    def _looking_ahead(self, iterator: Any) -> Lookahead:
        if self._lookahead is None or self._lookahead.source is not iterator:
            self._lookahead = Lookahead(iterator)
        # Epoch hooks may change the data, so they come before the next batch is read.
        steps = private(self._epochs(), "num_batches")
        self._lookahead.allowed = (
            not steps or self._armed_batch + self._model.steps_per_execution < steps
        )
        return self._lookahead

    def _run_execution(self, execution: Execution) -> None:
        size = remaining = self._model.steps_per_execution
        while remaining:
            wants = self.run.wants()
            count = 1
            if execution.can_fuse and not wants and self._unseen.seen_gradients:
                while count < remaining and not self.run.wants(ahead=count):
                    count += 1
            outcomes = (
                self._run_fused(execution, count) if count > 1 else self._run_one(execution, wants)
            )
            if not outcomes:
                if remaining == size:
                    raise StopIteration
                break
            remaining -= len(outcomes)
            if outcomes[-1].bad and self._model.stop_training:
                break

    def _run_fused(self, execution: Execution, count: int) -> list[StepOutputs]:
        with DeferredInterrupt():
            outcomes = self._unseen.checked(execution, lambda: execution.run_fused(count))
            if outcomes:
                self._record(execution, outcomes)
        return outcomes

    def _run_one(self, execution: Execution, wants: Wants) -> list[StepOutputs]:
        try:
            batch = execution.next_batch()
        except StopIteration:
            return []
        if wants & Wants.GRADIENTS and not self._runner.watcher.plan.gradients:
            # A callback has changed its mind, such as by setting `gradient_freq`.
            backend().sync(self._model)
            self._instrument()
            execution.runner = self._runner
        watcher, settings = self._runner.watcher, None
        if watcher.plan.clip:
            settings = self.run.thresholds(watcher.optimizer_names.names, MOST_CLIPPED_OPTIMIZERS)
        if wants:
            if wants & Wants.BATCH:
                self.run.offer_batch(execution.whole(batch))
            if wants & Wants.WEIGHTS:
                execution.prepare(batch, settings)
                self.run.copy_weights()
        # The first step's number may be corrected once it has shown how many updates it makes.
        keeps_gradients = bool(wants & Wants.GRADIENTS) or self._is_first_step
        with DeferredInterrupt():
            outcomes = self._unseen.checked(
                execution, lambda: [execution.run(batch, settings, keeps_gradients)]
            )
            if not keeps_gradients:
                outcomes[0].gradients = ()
            self._record(execution, outcomes)
        return outcomes

    def _record(self, execution: Execution, outcomes: list[StepOutputs]) -> None:
        last = outcomes[-1]
        measurements = [self._runner.watcher.measure(outcome) for outcome in outcomes]
        if last.bad:
            measurements[-1].data = execution.whole(last.batch)
            optimizers.start_averages(self._model)
        self._logs.note(last.logs, last.bad, any_is_good=not outcomes[0].bad)
        self._is_first_step = False
        self.run.record(measurements, lambda: self.run.finish_update(execution.first_value))
