"""Backs a run up together with the state of its callbacks."""

import functools
import os
import warnings
from typing import Any

from keras_gradcb._recovery import archive, backup, keras_callbacks
from keras_gradcb._utils import arguments, storage
from keras_gradcb._utils.names import listed
from keras_gradcb.callbacks.base import GradientCallback, always, neighbours


class GradientBackupAndRestore(GradientCallback):
    """Backs up a run together with its callbacks, and resumes it after an interruption.

    Use it in place of `keras.callbacks.BackupAndRestore`, with the same arguments. Run the same
    program again, and `fit` goes on from the last backup and prints where. The model must be built
    before `fit`. The callback's place in the list makes no difference.

    A backup holds the weights, the optimizers, the random state, the epoch and the step number. It
    also holds the state of Keras' callbacks such as `EarlyStopping` and `ModelCheckpoint`, and of
    each callback that has `get_backup_state`. It does not hold the place in a generator or dataset.
    It is one file, `gradcb_backup.npz`, which is replaced atomically.

    Args:
        backup_dir: A folder or URL that holds no other run's backup. Other files in it are left
            alone. A backup that Keras' own callback has left there is resumed too. Several
            processes need one shared folder.
        save_freq: `"epoch"`, or a number of batches. With a number, an interrupted epoch is
            started again from the weights of the last backup.
        double_checkpoint: Whether to keep the backup before the last too, which is used if the
            last is damaged.
        delete_checkpoint: Whether to delete the backup when the fit ends normally. The folder goes
            with it if the callback made it and it is then empty.

    Raises:
        ValueError: From `fit`, if the model is not built, or if the backup is from another model or
            in a later format. Nothing is restored then.
        OSError: From `fit`, if the backup is damaged. Nothing is restored then.

    Example:

    ```python
    callbacks = [gradcb.GradientRecovery(), gradcb.GradientBackupAndRestore("backup")]
    model.fit(x, y, epochs=10, callbacks=callbacks)
    ```
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike,
        save_freq: int | str = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        self.backup_dir = arguments.path("backup_dir", backup_dir)
        self.save_freq = arguments.integer_or("save_freq", save_freq, "epoch", 1)
        self.double_checkpoint = arguments.flag("double_checkpoint", double_checkpoint)
        self.delete_checkpoint = arguments.flag("delete_checkpoint", delete_checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_first_compile": None}

    @always
    def on_train_begin(self, logs: dict | None = None) -> None:
        model, run = self.model, self.gradient_run
        self._folder = folder = storage.resolved(os.fspath(self.backup_dir))
        self._batches = self._saved_batches = 0
        self._first_compile = backup.last_compile(model)
        backup.check_is_built(model)
        self._made_folder = not storage.files_at(folder).exists(folder)
        state = archive.load(folder)
        backup.check_processes_agree(state["step"] if state else -1, folder)
        if state is None:
            if (epoch := backup.restore_from_keras(model, folder)) is not None:
                self._announce(epoch, "")
            return
        if run.is_first_process:
            archive.repair(folder, state)
        self._made_folder = state["made_folder"]
        backup.restore_model(model, state["model"], folder)
        backup.continue_at(model, state["epoch"], state["step"])
        self._announce(state["epoch"], f", after step {state['step']:,}")
        # The others' `on_train_begin` resets their state.
        neighbours.after_all(model, self, "on_train_begin", lambda: self._restore_callbacks(state))

    @always
    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        backup.continue_at(self._model, None)  # Or the model's next fit would start here too.
        self._best_scores = keras_callbacks.best_scores(self._model)

    @always
    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        # Not at the batch's end: Keras may run that hook in another thread, beside the next step.
        if self._is_due():
            self._save(self.gradient_run.epoch)

    def on_gradient_result(self, result: Any) -> None:
        self._batches += 1

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        super().on_epoch_end(epoch, logs)

        def save_if_due() -> None:
            # A resumed run must know of a new best checkpoint, or it may save a worse one over it.
            has_new_best = keras_callbacks.best_scores(self.model) != self._best_scores
            if self.save_freq == "epoch" or self._is_due() or has_new_best:
                self._save(epoch + 1)

        neighbours.after_all(self.model, self, "on_epoch_end", save_if_due)

    def on_train_end(self, logs: dict | None = None) -> None:
        super().on_train_end(logs)
        backup.continue_at(self.model, None)
        if self.delete_checkpoint and self.gradient_run.is_first_process:
            # A later callback may yet have to save the model.
            delete = functools.partial(backup.delete, self._folder, self._made_folder)
            neighbours.after_all(self.model, self, "on_train_end", delete)

    def _is_due(self) -> bool:
        unsaved = self._batches - self._saved_batches
        return isinstance(self.save_freq, int) and unsaved >= self.save_freq

    def _announce(self, epoch: int, detail: str) -> None:
        epochs = (self.params or {}).get("epochs")
        where = f"at epoch {epoch + 1}" + (f" of {epochs}" if epochs else "")
        where = f"with all {epoch} epochs done" if epochs is not None and epoch >= epochs else where
        text = f"GradientBackupAndRestore resumes from '{self.backup_dir}' {where}{detail}."
        self.gradient_run.print(text)

    def _with_state(self) -> dict[str, Any]:
        """The callbacks that have a `get_backup_state` of their own, by class."""
        without_state = None, GradientCallback.get_backup_state
        everyone = neighbours.of(self.model) or self.gradient_run.callbacks
        found = [
            c for c in everyone if getattr(type(c), "get_backup_state", None) not in without_state
        ]
        return keras_callbacks.by_class_name(found)

    def _restore_callbacks(self, state: dict[str, Any]) -> None:
        model, found = self.model, self._with_state()
        keras_callbacks.set_states(model, state["keras"], self.gradient_run.is_first_process)
        states = backup.renamed(state["callbacks"], model, state["model"]["names"])
        for name, callback in found.items():
            if name in states:
                callback.set_backup_state(states[name])
        if new := [name for name in found if name not in states]:
            message = f"The backup has no state for {listed(new)}, which thus starts afresh."
            warnings.warn(message, stacklevel=2)

    def _save(self, next_epoch: int) -> None:
        model, run, self._saved_batches = self.model, self.gradient_run, self._batches
        # Resumed from the backup before, the run comes to the same stop. Another callback may have
        # stopped it only for now, as at a time limit.
        if run.is_stopped or keras_callbacks.has_stopped_early(model):
            return
        state = {
            "epoch": next_epoch,
            "step": run.step,
            "made_folder": self._made_folder,
            "callbacks": {
                name: each.get_backup_state() for name, each in self._with_state().items()
            },
            "keras": keras_callbacks.get_states(model),
            # Every process reads the variables, which may be spread over all of them.
            "model": backup.model_state(model, self._first_compile),
        }
        if run.is_first_process:
            archive.save(self._folder, state, self.double_checkpoint)
