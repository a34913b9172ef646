"""Tells corrupt values from rare but valid ones.

A gradient's norm cannot: a rare class, a heavy tail and a -9999 all make spikes. So a value is
corrupt only if it is a well-known code for "missing" or absurdly large, lies far from all the
others, and nothing else in the data explains it. In doubt, it is valid.
"""

import math
from collections.abc import Iterator

import numpy as np

# Codes for "missing": nines, negative powers of ten, that of well logs, and the limits of integers.
_NINES = [10.0**digits - 1 for digits in range(3, 8)] + [999.9, 9999.9, 999.99, 9999.99]
_CODES = np.array(
    [*_NINES, *np.negative(_NINES), -99, -99.9, -99.99, -1e3, -1e4, -1e5, -1e6, -999.25]
    + [-(2**15), 2**15 - 1, 2**16 - 1, -(2**31), 2**31],
    "float32",
)
_LEAST_CODE = np.abs(_CODES).min()
_CODE_GAP = 20  # A code lies this many times as far out as any other value on its side of a column.
_GAP = 1000  # Any other value is this many times larger than all ordinary ones of its array.
_ABSURD_GAP = 1e5  # The same, where all other rows have one value, so that these may be the signal.
# Extreme values that are so many, and differ, are a part of the data and not a slip.
_POPULATION, _POPULATION_SHARE = 10, 0.02
_CHANCE = 0.003  # How often corrupt records may look alike by chance, and so pass as valid.
_MOST_PEERS = 16  # Extreme rows that are compared with each other.


def may_have_any(array: np.ndarray) -> bool:
    """A quick test that spares most batches the rest."""
    large = array[np.abs(array) >= _LEAST_CODE]
    return bool((np.abs(large) >= _GAP).any() or np.isin(np.float32(large), _CODES).any())


def corrupt_rows(arrays: list[np.ndarray], keys: np.ndarray, count: int) -> Iterator[int]:
    """Those among the first `count` rows that hold an extreme value for no visible reason.

    Args:
        arrays: A finite matrix for each input and target, with each row's peak as its last column.
        keys: The same number for rows that are the same record.
    """
    codes = [_far_codes(array) for array in arrays]
    marks = [(code != 0) | _beyond_gap(a[:, -1]) for code, a in zip(codes, arrays, strict=True)]
    for array, code, is_extreme in zip(arrays, codes, marks, strict=True):
        values = np.where(code != 0, code, array[:, -1])
        for row in np.flatnonzero(is_extreme[:count]).tolist():
            ratios = values / values[row]
            # Other extreme rows of the same sign and order of magnitude.
            alike = np.flatnonzero(is_extreme & (ratios > 0.1) & (ratios < 10))
            peers = alike[np.unique(keys[alike], return_index=True)[1]][:_MOST_PEERS]
            # One corrupt value does not explain another. Nothing explains a -9999, though the time
            # of an outage sets its rows apart. A 9999 may be a price.
            others = (other for other, also in zip(arrays, marks, strict=True) if not also[row])
            if code[row] < 0 or not any(_set_apart(a[peers], a[~is_extreme]) for a in others):
                yield row


def _far_codes(array: np.ndarray) -> np.ndarray:
    """Each row's code that is far from the other values of its column, or 0."""
    found, is_code = np.zeros(len(array)), np.isin(np.float32(array), _CODES)
    for column in np.flatnonzero(is_code.any(axis=0) & (is_code.mean(axis=0) <= 0.5)):
        values, rest = array[:, column], array[~is_code[:, column], column]
        middle = np.median(rest)
        spread = np.where(values < middle, middle - rest.min(), rest.max() - middle)
        is_far = np.abs(values - middle) >= _CODE_GAP * np.maximum(spread, 1)
        found[is_far] = values[is_far]
    return found


def _beyond_gap(peaks: np.ndarray) -> np.ndarray:
    """Marks the few values that a wide gap parts from the rest."""
    sizes = np.sort(np.abs(peaks))
    for last in np.flatnonzero(sizes[1:] >= _GAP * np.maximum(sizes[:-1], 1)):
        rest, is_extreme = sizes[: last + 1], np.abs(peaks) > sizes[last]
        if rest[0] == rest[-1]:
            needed = _ABSURD_GAP
        else:  # A heavy tail has wide gaps of its own.
            needed = max(_GAP, rest[-1] / np.median(rest[rest > 0]))
        distinct = len(np.unique(peaks[is_extreme]))
        is_few = distinct < max(_POPULATION, _POPULATION_SHARE * len(peaks))
        if sizes[last + 1] >= needed * max(rest[-1], 1) and is_few and is_extreme.mean() <= 0.5:
            return is_extreme
    return np.zeros(len(peaks), bool)


def _set_apart(peers: np.ndarray, rest: np.ndarray) -> bool:
    """Whether some column tells these rows from the rest, so that a model could learn them."""
    low, high = rest.min(axis=0), rest.max(axis=0)
    if ((peers > 2 * high - low) | (peers < 2 * low - high)).all(axis=0).any():
        return True
    if not (pairs := len(peers) - 1):
        return False
    # By chance, the share of rows that is nearer to one peer than the next peer is uniform. The
    # sum of its negative logs then has a gamma distribution, whose tail Chernoff's bound gives.
    surprise = np.zeros(rest.shape[1])
    for one, following in zip(peers, peers[1:], strict=False):
        nearer = (np.abs(rest - one) <= np.abs(following - one)).sum(axis=0)
        surprise -= np.log((nearer + 1) / (len(rest) + 1))
    mean = max(surprise.max() / pairs, 1)
    return pairs * (mean - 1 - math.log(mean)) > math.log(rest.shape[1] / _CHANCE)
