"""The device and the ranks of a run. One device is a world of size 1."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torchtune import training, utils

from torchtune_gradnorm.errors import GradnormError, one_line
from torchtune_gradnorm.monitor.reduce.devices import CPU
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.config.settings import Settings

_FILE_TIMEOUT = timedelta(days=2)  # A large save can outlast gloo's 30 minutes.


def _device(name: str | None) -> torch.device:
    fix = "this machine has no such device for this rank{}; try device=cpu."
    try:
        device = utils.get_device(name)
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise refusal("device", name, fix.format(f" ({one_line(error)})")) from error
    if device.type == "cpu" and name and not name.startswith("cpu"):  # torchtune falls back.
        raise refusal("device", name, fix.format(""))
    return device


class World:
    """`dp_size` and `dp_rank` count the data-parallel ranks: those that see different samples."""

    def __init__(self, settings: Settings) -> None:
        self.device = _device(settings.device)
        try:
            self.dtype: torch.dtype = training.get_dtype(settings.dtype, self.device)
        except RuntimeError as error:
            raise refusal("dtype", settings.dtype, "this device lacks it; use fp32.") from error

        # cuDNN plans attention anew for each length, and most steps have a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)

        self._owns_group = training.is_distributed() and not dist.is_initialized()
        if self._owns_group:
            # gloo stands beside NCCL, so that counts made on the host can be added there.
            backend = training.get_distributed_backend(self.device.type, self.device.type != "cpu")
            dist.init_process_group(backend)
        self.ranks = Ranks.of(None, self.device)
        self.size, self.is_rank_zero = self.ranks.size, self.ranks.is_rank_zero
        settings.refuse_unfit(self.device.type, self.size)

        if settings.fsdp_cpu_offload and not dist.is_initialized():
            fix = "it needs FSDP; run a _distributed recipe, with --nproc_per_node 1 for one GPU."
            raise refusal("fsdp_cpu_offload", True, fix)

        self.tp_size = settings.tensor_parallel_dim
        self.dp_size, self.dp_rank = self.size // self.tp_size, self.ranks.rank // self.tp_size
        self.mesh: DeviceMesh | None = None
        if self.size > 1 or settings.fsdp_cpu_offload:
            shape = (self.dp_size, self.tp_size)
            self.mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("dp", "tp"))
        if settings.fsdp_cpu_offload:
            training.set_torch_num_threads()  # The optimizer runs on the CPU.
        self._patient = self.patient_ranks()

    def select_device(self) -> None:
        """For a new thread, which would otherwise work on the first GPU."""
        if self.device.type != "cpu" and self.device.index is not None:
            torch.accelerator.set_device_index(self.device.index)

    def patient_ranks(self) -> Ranks:
        """All ranks in a new gloo group, in which they may wait for each other's file writes."""
        if self.size == 1:
            return Ranks([], CPU)
        group: Any = dist.new_group(backend="gloo", timeout=_FILE_TIMEOUT)
        return Ranks([group], CPU)

    def all_reduce_counts(self, *local_counts: int) -> list[int]:
        """Sums over all ranks. It stays on the host, so no device is waited for."""
        counts = np.array(local_counts, dtype=np.int64)
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(counts))
        return counts.tolist()

    def on_all_ranks[T](self, work: Callable[[], T]) -> list[T]:
        """Each rank's result of `work`, however long it takes. All raise any rank's refusal."""
        return gathered(self._patient, work)

    def on_rank_zero[T](self, work: Callable[[], T]) -> T:
        """Like `on_all_ranks`, with the other ranks only waiting."""
        return self.on_all_ranks(lambda: work() if self.is_rank_zero else cast(T, None))[0]

    def close(self) -> None:
        if self._owns_group:
            # gloo's threads must let go of our last tensors while the interpreter still lives.
            dist.barrier()
            dist.destroy_process_group()


def gathered[T](ranks: Ranks, work: Callable[[], T]) -> list[T]:
    try:
        own: T | GradnormError = work()
    except GradnormError as error:
        own = error
    results = ranks.all_gather_object(own)
    for result in results:
        if isinstance(result, GradnormError):
            raise result
    return cast(list[T], results)
