"""The trained parameters in a fixed order, with the names under which they are logged."""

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


class Layout:
    """Row i of every table of sums belongs to `names[i]`, which has `sizes[i]` elements in all."""

    def __init__(self, names: Sequence[str], sizes: Sequence[int], by: str) -> None:
        self.names = list(names)
        self.sizes = torch.tensor(sizes, dtype=torch.float64, device="cpu")
        series = [_block_name(name) for name in names] if by == "block" else self.names
        numbers = {name: number for number, name in enumerate(dict.fromkeys(series))}
        self._series = list(numbers)
        self._keys: dict[str, list[str]] = {}
        self._rows = torch.tensor([numbers[n] for n in series], dtype=torch.long, device="cpu")

    def pooled(self, values: Tensor, reduce: str = "sum") -> Tensor:
        """A value for each logged series, from one for each parameter."""
        return values.new_zeros(len(self._series)).scatter_reduce_(0, self._rows, values, reduce)

    def named(self, columns: Mapping[str, Tensor]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for prefix, column in columns.items():
            if prefix not in self._keys:
                self._keys[prefix] = [f"{prefix}/{name}" for name in self._series]
            metrics.update(zip(self._keys[prefix], column.tolist(), strict=True))
        return metrics
