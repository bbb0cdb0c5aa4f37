"""Fewer points for the page, without losing what stands out."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchtune_gradnorm.records.history import Series

LINE_BUCKETS = 1500
MAP_COLUMNS = 400
MAP_CELLS = 150_000


def thin_line(series: Series) -> Series:
    """Each bucket's extremes, its first gap, and every point that is 3 times its median."""
    if len(series.steps) <= 3 * LINE_BUCKETS:
        return series
    kept = np.zeros(len(series.steps), dtype=bool)
    kept[[0, -1]] = True
    for bucket in np.array_split(np.arange(len(kept)), LINE_BUCKETS):
        is_finite = np.isfinite(series.values[bucket])
        kept[bucket[~is_finite][:1]] = True
        if len(bucket := bucket[is_finite]):
            values = series.values[bucket]
            kept[bucket[[values.argmin(), values.argmax()]]] = True
            kept[bucket[values > 3 * abs(np.median(values))]] = True
    return Series(series.steps[kept], series.values[kept])


class Peaks(NamedTuple):
    """A row for each bucket of steps. `values` and `steps` have a column for each layer."""

    first_steps: np.ndarray
    last_steps: np.ndarray
    values: np.ndarray
    steps: np.ndarray


def thin_map(series: Series) -> Peaks:
    """The largest value of each layer in each bucket of steps, and the step that had it."""
    length, layers = series.values.shape
    count = min(max(min(MAP_COLUMNS, MAP_CELLS // layers), 2), length)
    edges = np.arange(count + 1) * length // count
    rows = np.array(
        [
            start + np.nan_to_num(series.values[start:end], nan=-np.inf).argmax(axis=0)
            for start, end in pairwise(edges)
        ]
    )
    values = np.take_along_axis(series.values, rows, axis=0)
    return Peaks(series.steps[edges[:-1]], series.steps[edges[1:] - 1], values, series.steps[rows])
