"""The programs' data: synthetic, or bundled with scikit-learn. Every call gives the same arrays.

The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak. The tumors
are "Breast Cancer Wisconsin (Diagnostic)" by W. H. Wolberg, W. N. Street and O. L. Mangasarian.
"""

import numpy as np
from sklearn import datasets


def floats(a):
    return np.asarray(a, "float32")


def rng(seed=0):
    return np.random.default_rng(seed)


def standardized(a):
    return floats((a - a.mean(0)) / a.std(0))


def one_hot(y):
    return np.eye(int(y.max()) + 1, dtype="float32")[y]


def bundled(name, standardize=False, **options):
    """One of scikit-learn's data sets, shuffled."""
    x, y = getattr(datasets, "load_" + name)(return_X_y=True, **options)
    order = rng().permutation(len(x))
    return floats(standardized(x) if standardize else x)[order], y[order]


def digits(shape=(64,), scale=1 / 16):
    """By default the pixels are between 0 and 1."""
    x, y = bundled("digits")
    return (x * scale).reshape(-1, *shape), y


def digit_images():
    return digits((8, 8, 1))


def digit_rows():
    return digits((8, 8))


def digit_pixels():
    return digits((64, 1))


def digit_tokens():
    x, y = digits(scale=1)
    return x.astype("int32"), y


def digit_photos():
    x, y = digit_images()
    return x.repeat(4, axis=1).repeat(4, axis=2).repeat(3, axis=3), y


def cancer(raw=False):
    x, y = bundled("breast_cancer", standardize=not raw)
    return x, floats(y[:, None])


def wine(raw=False):
    return bundled("wine", standardize=not raw)


def diabetes(raw=False):
    """The targets are left unscaled: 25 to 346."""
    x, y = bundled("diabetes", standardize=not raw, scaled=False)
    return x, floats(y[:, None])


def tags():
    """Rows that each have any number of six tags."""
    x = floats(rng().normal(size=(2000, 15)))
    return x, floats(x @ rng(1).normal(size=(15, 6)) > 0)


def table(n=2000, d=12, k=2, **kw):
    x, y = datasets.make_classification(
        n,
        d,
        n_informative=min(d, 6),
        n_redundant=0,
        n_classes=k,
        class_sep=1.5,
        random_state=0,
        **kw,
    )
    return standardized(x), y


def friedman(n=2000):
    x, y = datasets.make_friedman1(n, 8, noise=0.5, random_state=0)
    return floats(x), floats(y)


def houses(n=1600):
    r = rng()
    area, rooms, year, km = (
        r.lognormal(7.3, 0.35, n),
        r.integers(1, 7, n),
        r.integers(1920, 2020, n),
        r.uniform(1, 40, n),
    )
    price = 9e4 + 170 * area + 12e3 * rooms + 700 * (year - 1920) - 3e3 * km + r.normal(0, 2e4, n)
    return floats(np.c_[area, rooms, year, km]), floats(price)


def windows(n=1500, t=8):
    """Windows of a noisy wave of about unit size, and the value after each."""
    i = np.arange(n + t)
    s = np.sin(i / 3) + 0.5 * np.sin(i / 11) + rng().normal(0, 0.06, n + t)
    return floats([s[j : j + t] for j in range(n)])[..., None], floats(s[t:])


def texts(n=2000, t=10, vocab=200, k=2, shortest=None):
    """Word ids from 1 up; 0 pads the end. Each class has ten favourite words."""
    r = rng()
    y = r.integers(0, k, n)
    x = np.where(
        r.random((n, t)) < 0.35,
        1 + 10 * y[:, None] + r.integers(0, 10, (n, t)),
        r.integers(1, vocab, (n, t)),
    )
    if shortest:
        x = x * (np.arange(t) < r.integers(shortest, t + 1, (n, 1)))
    return x.astype("int32"), y


def signals(n=1500, t=24, k=3):
    r = rng()
    y = r.integers(0, k, n)
    phase = r.uniform(0, 6.28, (n, 1, 3))
    x = np.sin(np.arange(t)[None, :, None] * (0.3 + 0.45 * y)[:, None, None] + phase)
    return floats(x + r.normal(0, 0.3, x.shape)), y


def boxes(n=800, side=12):
    """Images (0 to 1) of a bright rectangle, its mask, and its corners (0 to 1)."""
    r = rng()
    mask, corners = np.zeros((n, side, side, 1), "float32"), []
    for m in mask:
        h, w = r.integers(3, 7, 2)
        a, b = r.integers(0, side - h + 1), r.integers(0, side - w + 1)
        m[a : a + h, b : b + w] = 1
        corners.append([a, b, a + h, b + w])
    return (
        floats(np.clip(0.25 + 0.45 * mask + r.normal(0, 0.12, mask.shape), 0, 1)),
        mask,
        floats(corners) / side,
    )
