"""One run's layers: their ranking, and what the heat map and a layer's own plot draw."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from torchtune_gradnorm.records.history import History, Series
from torchtune_gradnorm.records.incident import printable
from torchtune_gradnorm.report.labels import layer_labels
from torchtune_gradnorm.report.numbers import to_json_list
from torchtune_gradnorm.report.thinning import thin_map


class Layer(NamedTuple):
    """Its gradient norm over all measured steps, not only over those that are drawn."""

    name: str
    median: float
    largest: float
    largest_step: int
    last: float


class Layers(NamedTuple):
    ranking: list[Layer]
    heat_map: dict[str, Any]


def layers_of(run: History) -> Layers | None:
    names, norms = run.layers("l2_norm/grad")
    if not (names and len(norms.steps)):
        return None
    names = [printable(name) for name in names]
    return Layers(_ranking(names, norms), _heat_map(names, norms))


def _ranking(names: list[str], norms: Series) -> list[Layer]:
    layers = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A layer may have no finite norm at all.
        for name, values in zip(names, norms.values.T, strict=True):
            peak = np.nan_to_num(values, nan=-1).argmax()
            median = float(np.nanmedian(values))
            layers.append(Layer(name, median, values[peak], int(norms.steps[peak]), values[-1]))
    return sorted(layers, key=lambda layer: -np.nan_to_num(layer.median, nan=np.inf))


def _heat_map(names: list[str], norms: Series) -> dict[str, Any]:
    peaks = thin_map(norms)
    offsets = peaks.steps - peaks.first_steps[:, None]  # Fewer digits than the steps themselves.
    columns = zip(names, layer_labels(names), peaks.values.T, offsets.T.tolist(), strict=True)
    return {
        "firstSteps": peaks.first_steps.tolist(),
        "lastSteps": peaks.last_steps.tolist(),
        "layers": [
            {"name": name, "label": label, "values": to_json_list(values, 4), "offsets": offset}
            for name, label, values, offset in columns
        ],
    }
