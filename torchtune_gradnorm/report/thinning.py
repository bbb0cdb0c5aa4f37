"""Fewer points for the page, without losing what stands out."""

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


def thin_map(series: Series) -> Series:
    """The largest value of each layer in each bucket of steps."""
    columns = max(min(MAP_COLUMNS, MAP_CELLS // series.values.shape[1]), 2)
    starts = np.unique(np.linspace(0, len(series.steps), columns, endpoint=False).astype(int))
    return Series(series.steps[starts], np.fmax.reduceat(series.values, starts))
