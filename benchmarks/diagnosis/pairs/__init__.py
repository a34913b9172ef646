"""Faulty programs, each with its fix. Their faults are model-labelled.

The faults are of kinds that public questions report, some as collected by DeepLocalize
(github.com/Wardat-ISU/DeepLocalize) and DeepFD (github.com/ArabelaTso/DeepFD).
"""

from . import inputs, losses, rates, wiring  # noqa: F401
from .parts import PAIRS  # noqa: F401
