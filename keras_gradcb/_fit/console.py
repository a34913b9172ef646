"""Prints between the lines of Keras' progress bar."""

from keras_gradcb._keras import imported


class Console:
    """Follows whether the progress bar is in mid-line, and starts a new line if so."""

    def __init__(self, verbose: int | str) -> None:
        self._verbose = verbose
        self._bar_is_open = False
        self._held: list[str] | None = None

    def print(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
        else:
            # As Keras prints, so that `keras.utils.disable_interactive_logging` applies.
            imported("print_msg")("\n" + text if self._bar_is_open else text)

    def note_step(self) -> None:
        self._bar_is_open = self._verbose in (1, "auto")

    def hold(self) -> None:
        """At an epoch's end Keras has yet to finish its line, so messages wait for `release`."""
        self._held = [] if self._verbose else None

    def release(self) -> None:
        held, self._held, self._bar_is_open = self._held or [], None, False
        for text in held:
            self.print(text)
