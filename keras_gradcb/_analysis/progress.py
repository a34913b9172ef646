"""Shows the steps of all trial runs in one progress bar."""

from typing import Any

import keras


class Progress:
    """One bar for all runs, with the time that is left.

    It expects the typical number of `runs`, and then one more at a time, so its end may move.
    """

    def __init__(self, steps: int, verbose: Any, runs: int) -> None:
        self._done, self._steps = 0, steps
        self._bar = keras.utils.Progbar(runs * steps, verbose=1 if verbose == "auto" else verbose)

    def add(self, steps: int = 1) -> None:
        self._done += steps
        while self._bar.target <= self._done:
            self._bar.target += self._steps
        self._bar.update(self._done, finalize=False)

    def finish(self) -> None:
        if self._done:
            self._bar.target = self._done
            self._bar.update(self._done, finalize=True)
