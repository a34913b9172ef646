"""Draws the log's heat map with Pillow, since Matplotlib is optional and slow to load."""

import io
import itertools
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from keras_gradcb._stats.layers import NormGrid, by_layer, heat_map
from keras_gradcb._utils.figures import shortened

# In pixels: the picture, and the map within it. TensorBoard's card shows them at half the size.
_SIZE, _WIDTH, _HEIGHT, _LEFT, _TOP = (720, 520), 420, 440, 225, 30
_FONT_SIZE, _MOST_LABELS = 15, 22
_VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])
_SHADES = 64  # Few colours keep the file small.
_GREY, _RED = (211, 211, 211), (230, 30, 30)


def draw(grid: NormGrid) -> bytes:
    """A PNG of the norms by layer and step, with axes and a colour bar."""
    names, rows = by_layer(grid.names, np.transpose(grid.columns))
    cells, (low, high) = heat_map(names, rows, _HEIGHT, _WIDTH)
    colours = _coloured((cells - low) / (high - low))
    colours[~np.isfinite(cells)] = _RED
    colours[cells == -math.inf] = _GREY  # The logarithm of 0.
    area = Image.fromarray(colours).resize((_WIDTH, _HEIGHT), Image.Resampling.NEAREST)
    image = Image.new("RGB", _SIZE, "white")
    image.paste(area, (_LEFT, _TOP))
    bar, bottom = _LEFT + _WIDTH + 8, _TOP + _HEIGHT
    ramp = np.linspace(1, 0, _HEIGHT)[:, None].repeat(12, axis=1)
    image.paste(Image.fromarray(_coloured(ramp)), (bar, _TOP))

    pen, font = ImageDraw.Draw(image), ImageFont.load_default(_FONT_SIZE)

    def write(x: float, y: float, text: str, anchor: str) -> None:
        pen.text((x, y), " ".join(text.split()), "black", font, anchor)

    write(_LEFT, _TOP - 8, f"Gradient norms of {len(names)} layers (grey: 0, red: NaN)", "ls")
    # The layers' names, on the left.
    for row in range(0, len(names), math.ceil(len(names) / _MOST_LABELS)):
        y, label = _TOP + (row + 0.5) * _HEIGHT / len(names), shortened(names[row], 40)
        while font.getlength(label) > _LEFT - 12:
            label = shortened(label, len(label) - 1)
        pen.line([(_LEFT - 5, y), (_LEFT - 1, y)], "black")
        write(_LEFT - 8, y, label, "rm")
    # The steps, below.
    for step in _round_steps(grid.first, grid.last):
        x = _LEFT + (step - grid.first + 0.5) * _WIDTH / (len(grid.columns) * grid.width)
        pen.line([(x, bottom), (x, bottom + 4)], "black")
        write(x, bottom + 7, f"{step:,}", "mt")
    write(_LEFT + _WIDTH / 2, bottom + 28, "step", "mt")
    # The norms, beside the colour bar.
    powers = range(math.floor(low), math.floor(high) + 1, math.ceil((high - low) / 10))
    for power, digit in itertools.product(powers, (1, 3) if high - low < 3 else (1,)):
        if 0 <= (share := (power + math.log10(digit) - low) / (high - low)) <= 1:
            write(bar + 16, bottom - share * _HEIGHT, f"{digit}e{power}", "lm")
    image.save(buffer := io.BytesIO(), "png", compress_level=3)
    return buffer.getvalue()


def _coloured(shares: np.ndarray) -> np.ndarray:
    """An RGB colour for each value from 0 to 1."""
    stops, shades = np.linspace(0, 1, len(_VIRIDIS)), np.linspace(0, 1, _SHADES)
    palette = np.transpose([np.interp(shades, stops, channel) for channel in _VIRIDIS.T])
    indices = np.rint(np.nan_to_num(shares).clip(0, 1) * (_SHADES - 1)).astype(int)
    return palette.astype("uint8")[indices]


def _round_steps(first: int, last: int) -> range:
    """At most six steps for the axis, at a gap of 1, 2 or 5 times a power of ten."""
    least = max((last - first) / 5, 1)
    unit = 10 ** math.floor(math.log10(least))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return range(math.ceil(first / gap) * gap, last + 1, gap)
