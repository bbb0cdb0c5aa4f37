"""The names under which parameters are logged."""

import itertools
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

_WRAPPER_NAMES = {"_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module"}


def clean_name(name: str) -> str:
    """`name` without the traces of activation checkpointing, compile and FSDP."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def parameter_names(model: nn.Module) -> dict[Tensor, str]:
    """The name that each parameter has in the unwrapped model. A tied one has its first name."""
    replicated = {
        f"{prefix}.module.".lstrip(".")
        for prefix, module in model.named_modules()
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    }
    names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters():
        for prefix in filter(name.startswith, replicated):
            name = prefix.removesuffix("module.") + name.removeprefix(prefix)
        names[parameter] = clean_name(name)
    return names


def _block_name(name: str) -> str:
    """`layers.7` for all that is in that layer. Outside a list of layers, the owning module."""
    numbered = re.match(r"(?:[^.]+\.)*?\d+(?=\.|$)", name)
    return numbered.group() if numbered else name.rpartition(".")[0] or name


class Layers:
    """What per-layer metrics are logged for: each parameter, or each block (`grad_stats_by`)."""

    def __init__(self, names: Sequence[str], by: str) -> None:
        series = [_block_name(name) for name in names] if by == "block" else names
        numbers = {name: number for number, name in enumerate(dict.fromkeys(series))}
        self.series = list(numbers)
        self._keys: dict[str, list[str]] = {}
        self._rows = torch.tensor([numbers[n] for n in series], dtype=torch.long, device="cpu")

    def pooled(self, values: Tensor, reduce: str = "sum") -> Tensor:
        """A value for each layer, from one for each parameter."""
        return values.new_zeros(len(self.series)).scatter_reduce_(0, self._rows, values, reduce)

    def named(
        self, columns: Mapping[str, Tensor], wanted: Tensor | None = None
    ) -> dict[str, float]:
        """The metric `PREFIX/LAYER` for each prefix of `columns`, and each `wanted` layer."""
        metrics: dict[str, float] = {}
        for prefix, column in columns.items():
            if prefix not in self._keys:
                self._keys[prefix] = [f"{prefix}/{name}" for name in self.series]
            pairs = zip(self._keys[prefix], column.tolist(), strict=True)
            metrics.update(pairs if wanted is None else itertools.compress(pairs, wanted.tolist()))
        return metrics
