"""A pickle names its classes' modules, so those of the first release must stay importable."""

import importlib
import sys

_ANALYSES = "origin origin.record survey survey.result diagnosis diagnosis.records diagnosis.result"
_MOVED = {
    "_records": "_step.records",
    "_names": "_utils.names",
    "_trend": "_stats.trend",
    "_survey.magnitudes": "_stats.magnitudes",
    **{f"_{name}": f"_analysis.{name}" for name in _ANALYSES.split()},
}
for _old, _new in _MOVED.items():
    sys.modules[f"{__package__}.{_old}"] = importlib.import_module(f"{__package__}.{_new}")
