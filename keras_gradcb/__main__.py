"""Prints the summary of a run that `GradientTensorBoard` logged, or compares several."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from keras_gradcb._summary import page, words
from keras_gradcb._summary.log import logged_run_of, read_all
from keras_gradcb._utils.names import as_columns


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m keras_gradcb", description=__doc__)
    parser.add_argument("log_dirs", nargs="+", metavar="LOG_DIR", help="a run's folder or URL")
    parser.add_argument("--html", metavar="PATH", help="also write a page with pictures")
    options = parser.parse_args(arguments)
    try:
        runs = [logged_run_of(log) for folder in options.log_dirs for log in read_all(folder)]
        table = [as_columns(words.comparison(runs))] if len(runs) > 1 else []
        text = "\n\n".join([*map(words.summary, runs), *table])
        encoding = sys.stdout.encoding or "utf-8"  # A terminal may lack some of the characters.
        print(text.encode(encoding, "backslashreplace").decode(encoding))
        if options.html:
            Path(options.html).write_text(page.document(runs), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
