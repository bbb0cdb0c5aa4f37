"""One read of each local shard, giving a row of float64 sums that add up across ranks."""

import contextlib
import contextvars
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtune_gradnorm.monitor.reduce.devices import (
    CPU,
    numbers_to_device,
    summing_device,
    to_device,
)
from torchtune_gradnorm.monitor.reduce.kernels import as_columns, element_sizes, kernel_for
from torchtune_gradnorm.monitor.reduce.shards import blocks

SQUARES, ABS_SUM, ABS_MAX = range(3)
PLAIN, DETAIL = (2.0,), (2.0, 1.0, math.inf)  # The norm order of each column.

_EMPTY = torch.empty(0, device="cpu")
_GPU_DTYPE = contextvars.ContextVar("gpu_dtype", default=torch.float64)


@contextlib.contextmanager
def float32_on_gpus() -> Iterator[None]:
    """Most cards are slow at float64. The caller reads again without this, if `is_out_of_range`.

    CUDA's multi-tensor norm adds at most 32 values in a row, and then pairs, so it keeps 1e-6.
    """
    token = _GPU_DTYPE.set(torch.float32)
    try:
        yield
    finally:
        _GPU_DTYPE.reset(token)


def is_out_of_range(squares: Tensor) -> bool:
    """Whether float32 may have overflowed or underflowed in one of these sums."""
    return bool((squares.isinf() | ((squares > 0) & (squares < 1e-28))).any())


def local_sums(shards: Sequence[Tensor | None], *, detail: bool = False) -> Tensor:
    """A row for each shard: SQUARES, with ABS_SUM and ABS_MAX if `detail`. None gives zeros."""
    return NormAccumulator(DETAIL if detail else PLAIN).read(shards).table()


class NormAccumulator:
    """A row for each shard read, with the sum of |x|^order, or the maximum, for each order.

    On a GPU `read` only launches the norms, so that a hook can afford it for each gradient.
    """

    def __init__(self, orders: tuple[float, ...] = PLAIN) -> None:
        self._orders = orders
        self.rows = 0
        # The CPU kernel's results, in one buffer. As small tensors, kept between the large ones of
        # a backward pass, they would fragment the heap.
        self._on_host = array("d")
        # A GPU kernel's results: the first row of each `read`, and its table.
        self._on_gpus: dict[int, Tensor] = {}
        # For each device: the row of each piece, and for each order each piece's norm.
        self._norms: dict[torch.device, tuple[list[int], dict[float, list[Tensor]]]] = {}

    def read(self, shards: Sequence[Any]) -> "NormAccumulator":
        device = next((shard.device for shard in shards if shard is not None), CPU)
        sizes = element_sizes(shards, device)
        on_host = bytes(self._on_host.itemsize * len(shards) * len(self._orders))
        is_fused = any(sizes) and self._orders in (PLAIN, DETAIL)
        if is_fused and (kernel := kernel_for(__package__, device)):
            dense = shards
            if not all(sizes):
                dense = [s if size else _EMPTY for s, size in zip(shards, sizes, strict=True)]
            columns, detail = as_columns(sizes, dense), self._orders == DETAIL
            if device.type == "cpu":
                on_host = kernel.sums(columns, detail=detail).tobytes()
            else:
                self._on_gpus[self.rows] = kernel.sums(columns, device, detail=detail)
        else:
            sizes = [0] * len(shards)
        self._on_host.frombytes(on_host)
        if not all(sizes):
            rows = enumerate(zip(shards, sizes, strict=True), self.rows)
            self._read_with_torch({row: s for row, (s, size) in rows if s is not None and not size})
        self.rows += len(shards)
        return self

    @torch.no_grad()
    def _read_with_torch(self, shards: Mapping[int, Tensor]) -> None:
        """It serves any device, dtype and layout, through torch's multi-tensor norms."""
        groups: dict[tuple[torch.device, torch.dtype, bool], list[tuple[int, Tensor]]] = {}
        for row, shard in shards.items():
            for piece in _pieces(shard, self._orders):
                # One strided piece would take its whole list off CUDA's multi-tensor kernel.
                kind = piece.device, piece.dtype, piece.is_contiguous()
                groups.setdefault(kind, []).append((row, piece))
        for (device, dtype, _), group in groups.items():
            rows, norms = self._norms.setdefault(device, ([], {o: [] for o in self._orders}))
            rows += [row for row, _ in group]
            pieces = [piece for _, piece in group]
            least = {"cpu": torch.float64, "cuda": _GPU_DTYPE.get()}.get(device.type, torch.float32)
            wide = dtype if dtype == torch.float64 else least
            for order in self._orders:
                norms[order] += torch._foreach_norm(pieces, order, dtype=wide)

    def table(self) -> Tensor:
        """On the GPU if a shard was there, so that the host does not wait."""
        if not self.rows:
            return torch.zeros(0, len(self._orders), dtype=torch.float64, device="cpu")
        parts = list(self._on_gpus.values())
        if parts and len(parts[0]) == self.rows and not self._norms:
            return parts[0]
        table = torch.frombuffer(self._on_host, dtype=torch.float64).view(self.rows, -1).clone()
        table = to_device(table, summing_device([*(t.device for t in parts), *self._norms]))
        if parts:
            rows = [
                row for first, t in self._on_gpus.items() for row in range(first, first + len(t))
            ]
            values = torch.cat([to_device(part, table.device) for part in parts])
            table.index_copy_(0, numbers_to_device(rows, table.device, torch.long), values)
        for rows, norms in self._norms.values():
            index = numbers_to_device(rows, table.device, torch.long)
            for column, order in enumerate(self._orders):
                values = to_device(torch.stack(norms[order]), table.device).double()
                if order == math.inf:
                    table[:, column].scatter_reduce_(0, index, values, "amax")
                else:
                    table[:, column].index_add_(0, index, values**order)
        return table


def _pieces(shard: Tensor, orders: Sequence[float]) -> list[Tensor]:
    """Views whose norms torch can take in a wider dtype without a large copy."""
    if shard.is_sparse:
        shard = shard.coalesce().values()
    if shard.numel() == 0:
        return []
    if shard.is_complex():
        return [block.abs() for block in blocks(shard)]
    if shard.is_cuda and shard.is_contiguous() and all(order in DETAIL for order in orders):
        # This kernel widens as it reads, but gives every piece the scratch that the largest needs.
        return list(blocks(shard, 1 << 26))
    return list(blocks(shard))


def unscaled(sums: Tensor, loss_scale: Tensor | float | None) -> Tensor:
    """From `local_sums` of gradients that carry `loss_scale`, those of the true gradients."""
    if loss_scale is None:
        return sums
    if isinstance(loss_scale, Tensor):
        loss_scale = to_device(loss_scale, sums.device).double()
    sums /= loss_scale
    sums[:, SQUARES] /= loss_scale
    return sums
