"""One read of each local shard, giving a row of float64 sums for each tensor.

Rows add up across ranks. The first column counts the elements that were read, so the total also
tells how many copies of the tensor the ranks hold: no placement or mesh needs to be understood.
"""

import functools
import importlib.util
import math
from array import array
from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
from torch import Tensor

from torchtune_gradnorm.core.ranks import has_float64, moved, sent, summing_device
from torchtune_gradnorm.core.shards import blocks

COUNT, SQUARES, ABS_SUM, ABS_MAX = range(4)
PLAIN, DETAIL = (2.0,), (2.0, 1.0, math.inf)  # The orders of those columns.

_KERNEL_ELEMENT_SIZES = {torch.float32: 4, torch.bfloat16: 2}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@functools.cache
def cpu_kernels() -> ModuleType | None:
    """Imported at the first CPU tensor, so GPU runs never pay for it. None with torch alone."""
    if importlib.util.find_spec("numba") is None:
        return None
    return importlib.import_module("torchtune_gradnorm.core.cpu_kernels")


def kernel_element_size(tensor: Tensor) -> int | None:
    """None unless `tensor` is the dense CPU memory that `cpu_kernels` can read."""
    if type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.is_contiguous():
        return _KERNEL_ELEMENT_SIZES.get(tensor.dtype)
    return None


def local_sums(shards: Sequence[Tensor | None], *, detail: bool = False) -> Tensor:
    """A row of COUNT and SQUARES for each shard, with ABS_SUM and ABS_MAX if `detail`."""
    return Tally.of(detail=detail).read(shards).table()


class Tally:
    """A row for each shard read: COUNT, then the sum of |x|^order, or the maximum, for each order.

    On a GPU `read` only launches the norms, so that a hook can afford it for each gradient.
    """

    def __init__(self, orders: tuple[float, ...] = PLAIN) -> None:
        self._orders = orders
        self.rows = 0
        # The rows as far as the host knows them. Small tensors, kept between the large ones of a
        # backward pass, would split up the CPU's heap.
        self._known, self._width = array("d"), 1 + len(orders)
        # For each device, the row of each piece, and for each order each piece's norm.
        self._norms: dict[torch.device, tuple[list[int], dict[float, list[Tensor]]]] = {}

    @classmethod
    def of(cls, *, detail: bool) -> "Tally":
        return cls(DETAIL if detail else PLAIN)

    def read(self, shards: Sequence[Tensor | None]) -> "Tally":
        memory: list[int] = []
        others: dict[int, Tensor] = {}
        for row, shard in enumerate(shards, self.rows):
            if shard is not None and (size := kernel_element_size(shard)):
                memory += (shard.numel(), size, shard.data_ptr())
            else:
                memory += (0, 0, 0)
                if shard is not None:
                    others[row] = shard
        if any(memory) and self._orders in (PLAIN, DETAIL) and (kernels := cpu_kernels()):
            self._known.frombytes(kernels.sums(memory, detail=self._orders == DETAIL).tobytes())
        else:
            self._known.extend([0.0] * (self._width * len(shards)))
            others = {row: s for row, s in enumerate(shards, self.rows) if s is not None}
        if others:
            self._read_with_torch(others)
        self.rows += len(shards)
        return self

    @torch.no_grad()
    def _read_with_torch(self, shards: Mapping[int, Tensor]) -> None:
        """It serves any device, dtype and layout, through torch's multi-tensor norms."""
        groups: dict[tuple[torch.device, torch.dtype, bool], list[tuple[int, Tensor]]] = {}
        for row, shard in shards.items():
            self._known[row * self._width + COUNT] = shard.numel()
            for piece in _pieces(shard, self._orders):
                # One strided piece would take its whole list off CUDA's multi-tensor kernel.
                kind = piece.device, piece.dtype, piece.is_contiguous()
                groups.setdefault(kind, []).append((row, piece))
        for (device, *_), group in groups.items():
            rows, norms = self._norms.setdefault(device, ([], {o: [] for o in self._orders}))
            rows += [row for row, _ in group]
            pieces = [piece for _, piece in group]
            wide = torch.float64 if has_float64(device) else torch.float32
            for order in self._orders:
                norms[order] += torch._foreach_norm(pieces, order, dtype=wide)

    def table(self) -> Tensor:
        """On the GPU if a shard was there, so that the host does not wait."""
        if not self.rows:
            return torch.zeros(0, self._width, dtype=torch.float64, device="cpu")
        table = torch.frombuffer(self._known, dtype=torch.float64).view(self.rows, -1).clone()
        table = moved(table, summing_device(self._norms))
        for rows, norms in self._norms.values():
            index = sent(rows, table.device, torch.long)
            for column, order in enumerate(self._orders, start=1):
                values = moved(torch.stack(norms[order]), table.device).double()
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


def counted_once(totals: Tensor, sizes: Tensor) -> Tensor:
    """Rows that were added up across ranks, divided by the number of copies that went in."""
    return totals * (sizes / totals[:, COUNT].clamp(min=1)).unsqueeze(1)


def unscaled(sums: Tensor, loss_scale: Tensor | float) -> Tensor:
    """`local_sums` of gradients that carry `loss_scale`, as if they did not."""
    scale = (
        moved(loss_scale, sums.device).double() if isinstance(loss_scale, Tensor) else loss_scale
    )
    sums[:, SQUARES:] /= scale
    sums[:, SQUARES] /= scale
    return sums
