"""Writes the kinds' sections of findings.md from the checks: `python docs/make_findings.py`.

A section is the docstring of that kind's file. Braces in it take the value of a threshold, and a
line that is indented goes on the one before, which lets a table's row be wrapped.
"""

import re
from pathlib import Path

from keras_gradcb._diagnosis.checklist import KINDS

PAGE = Path(__file__).with_name("findings.md")
MARK = "<!-- make_findings.py writes the rest from keras_gradcb/_diagnosis/checks/. -->\n"


def section(kind, file):
    text = re.sub(r"\n +", " ", file.__doc__.format(**vars(file)))
    return f"\n## `{kind}`\n\n{text.strip()}\n"


def page():
    introduction = PAGE.read_text("utf-8").partition(MARK)[0]
    return introduction + MARK + "".join(section(kind, file) for kind, file in KINDS.items())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
