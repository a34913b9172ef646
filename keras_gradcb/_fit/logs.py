"""What `fit` logs for batches that were skipped."""

import math
from typing import Any

from keras_gradcb._backend import backend
from keras_gradcb._fit.stand_ins import StandIn


class FitLogs:
    """Keeps an empty metric's 0 out of the logs, where it would look like a perfect loss."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._latest: Any = None  # The logs of the last batch that was not skipped.
        self._skipped: Any = None  # The last batch's own logs, if it was skipped.
        self._applied_in_epoch = False
        self._stand_in: StandIn | None = None

    def update(self, logs: Any, last_skipped: bool, any_applied: bool) -> None:
        """Takes the logs after one batch, or after the last of a compiled loop."""
        self._applied_in_epoch |= any_applied
        if last_skipped and isinstance(logs, dict):
            self._skipped = logs
            if any_applied:  # A compiled loop shows the logs of its last batch only.
                self._latest = self._from_metrics(logs, self._filled_metrics())
        else:
            self._latest, self._skipped = logs, None

    def reread(self) -> None:
        """Reads the logs from the metrics again, after a callback has restored those."""
        logs, metrics = self._skipped or self._latest, self._filled_metrics()
        if isinstance(logs, dict):
            self._applied_in_epoch, self._skipped = bool(metrics), logs
            self._latest = self._from_metrics(logs, metrics) if metrics else None

    def for_batch(self) -> Any:
        """What `train_function` returns."""
        self._remove_stand_in()
        logs = self._latest
        if self._skipped is not None and not self._applied_in_epoch:
            all_nan = dict.fromkeys(self._skipped, math.nan)
            if logs is None:
                # If the fit goes on, NaN would set off `TerminateOnNaN` and spoil the progress bar.
                logs = all_nan if self._model.stop_training else dict.fromkeys(all_nan, 0.0)
            self._replace_epoch_logs(logs, all_nan)
        return logs

    def end_epoch(self) -> None:
        self._applied_in_epoch = False
        self._remove_stand_in()

    def _filled_metrics(self) -> list[Any]:
        """The metrics that are not empty. A custom step may never update Keras' loss tracker."""
        ops = backend()
        ops.sync(self._model)
        metrics = self._model.metrics
        return [m for m in metrics if any(ops.to_numpy(v.value).any() for v in m.variables)]

    def _from_metrics(self, like: dict, metrics: list[Any]) -> dict[str, Any]:
        current = dict(self._latest or {})
        for metric in metrics:
            result = metric.result()
            current.update(result if isinstance(result, dict) else {metric.name: result})
        return {key: current.get(key, math.nan) for key in like}

    def _replace_epoch_logs(self, returned: Any, replacement: dict[str, float]) -> None:
        """Replaces the epoch's logs where `fit` makes them, before any callback sees them."""

        def epoch_logs(logs: Any) -> Any:
            if logs is returned:
                return replacement
            # This is an `evaluate`, which may come before the epoch's end.
            if self._stand_in is stand_in:
                self._replace_epoch_logs(returned, replacement)
            return stand_in.original(logs)

        stand_in = self._stand_in = StandIn(self._model, "_get_metrics_result_or_logs", epoch_logs)

    def _remove_stand_in(self) -> None:
        if self._stand_in is not None:
            self._stand_in.remove()
            self._stand_in = None
