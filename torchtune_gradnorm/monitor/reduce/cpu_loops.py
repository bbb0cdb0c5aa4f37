"""What the fused CPU loops share: compiling, reading bfloat16, and work for each thread."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

BLOCK = 1 << 16  # Threads share out whole blocks, so their number changes no float32 sum.
_PARALLEL_FROM = 1 << 17  # Elements. Below this, waking the threads costs more than they save.
FLOAT32, BFLOAT16 = np.uint32(0), np.uint16(0)  # Their types select a specialisation.
RUN = 1024  # Elements that are added in float32.
NARROW, WIDE = np.float32(0), np.float64(0)

# Reordered sums vectorise. The other fast-math flags would assume away NaN and infinity.
loop = numba.njit(
    fastmath={"reassoc", "contract"},
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)


def entry(function: Callable[..., None], *, parallel: bool = False) -> Any:
    compiled = numba.njit(nogil=True, parallel=parallel)(function)
    with contextlib.suppress(RuntimeError):  # No writable folder: compile at each start.
        compiled.enable_caching()
    return compiled


@intrinsic
def load(_context: Any, address: Any, index: Any, kind: Any) -> Any:
    """Element `index` at `address`, as a float32. A bfloat16 is the top half of one."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], context.get_value_type(kind).as_pointer())
        bits = builder.load(builder.gep(pointer, [args[1]]))
        if kind.bitwidth == 16:
            bits = builder.shl(builder.zext(bits, ir.IntType(32)), ir.IntType(32)(16))
        return builder.bitcast(bits, ir.FloatType())

    return numba.float32(address, index, kind), generate


@loop
def in_range(squares: float) -> bool:
    """Whether float32 has held a sum of squares without underflow or overflow."""
    return 1e-28 < squares < np.inf


@loop
def own_span(offset: int, count: int, total: int, thread: int, threads: int) -> tuple[int, int]:
    """The whole blocks of a tensor that fall to `thread`, if all tensors lay end to end."""
    first = max(total * thread // threads - offset, 0)
    last = max(total * (thread + 1) // threads - offset, 0)
    return -(-first // BLOCK) * BLOCK, min(-(-last // BLOCK) * BLOCK, count)


def share_out(kernels: Any, table: np.ndarray, columns: int, *arguments: Any) -> np.ndarray:
    """Run a kernel on as many threads as torch uses, and return each thread's partial sums."""
    serial, parallel = kernels
    torch_threads = torch.get_num_threads()
    threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS)
    if threads == 1 or table[:, 0].sum() < _PARALLEL_FROM:
        out = np.zeros((1, len(table), columns))
        serial(table, *arguments, out, 0)
        return out
    numba.set_num_threads(threads)
    if torch.get_num_threads() != torch_threads:  # numba's first start resets OpenMP's count.
        torch.set_num_threads(torch_threads)
    out = np.zeros((threads, len(table), columns))
    parallel(table, *arguments, out)
    return out


def as_table(columns: Sequence[Iterable[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain(*columns), np.int64).reshape(len(columns), -1).T.copy()
