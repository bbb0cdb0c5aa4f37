"""Short labels for runs and layers: what all names begin with tells none from another."""

import os
from collections.abc import Sequence
from pathlib import Path


def run_labels(paths: Sequence[Path]) -> list[str]:
    folders = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    labels = [str(Path(*parts)) for parts in _without_shared_start(folders, least=1)]
    if len(set(labels)) < len(labels):
        return [f"{label} ({number})" for number, label in enumerate(labels, start=1)]
    return labels


def layer_labels(names: Sequence[str]) -> list[str]:
    words = [name.split(".") for name in names]
    return [".".join(parts) for parts in _without_shared_start(words, least=2)]


def _without_shared_start(names: Sequence[Sequence[str]], least: int) -> list[Sequence[str]]:
    """Each name keeps its last `least` parts."""
    shared, most = 0, min(map(len, names)) - least
    while shared < most and len({parts[shared] for parts in names}) == 1:
        shared += 1
    return [parts[shared:] for parts in names]
