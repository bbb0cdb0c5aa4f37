"""The device and the ranks of a run. One device is a world of size 1."""

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torchtune import training, utils

from torchtune_gradnorm.core.ranks import Ranks
from torchtune_gradnorm.errors import one_line
from torchtune_gradnorm.parsing import refusal
from torchtune_gradnorm.training.settings import Settings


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
    """`dp_` speaks of the data-parallel ranks: those that see different samples."""

    def __init__(self, settings: Settings) -> None:
        self.device = _device(settings.device)
        try:
            self.dtype: torch.dtype = training.get_dtype(settings.dtype, self.device)
        except RuntimeError as error:
            raise refusal("dtype", settings.dtype, "this device lacks it; use fp32.") from error

        self._owns_group = training.is_distributed() and not dist.is_initialized()
        if self._owns_group:
            # gloo stands beside NCCL, so that counts made on the host can be added there.
            backend = training.get_distributed_backend(self.device.type, self.device.type != "cpu")
            dist.init_process_group(backend)
        self.ranks = Ranks.of(None, self.device)
        self.size, self.is_first = self.ranks.size, self.ranks.rank == 0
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

    def count(self, *local_counts: int) -> list[int]:
        """Sums over the data-parallel ranks. It stays on the host, so no device is waited for."""
        counts = np.array(local_counts, dtype=np.int64)
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(counts))
        return [int(count) // self.tp_size for count in counts]

    def wait_for_all(self) -> None:
        self.count(0)

    def close(self) -> None:
        if self._owns_group:
            # gloo's threads must let go of our last tensors while the interpreter still lives.
            dist.barrier()
            dist.destroy_process_group()
