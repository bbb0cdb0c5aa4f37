"""The objective's metrics on the validation set."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from torchtune_gradnorm.monitor.reduce.means import Mean, add_into, global_means
from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.data.loader import Data
from torchtune_gradnorm.training.randomness import random_state_kept
from torchtune_gradnorm.training.run import Run

Objective = Callable[[Batch], dict[str, Mean]]


@torch.no_grad()
def validate(run: Run, model: nn.Module, data: Data, objective: Objective) -> dict[str, float]:
    """`val_loss` and so on, over each validation sample once. Call it on all ranks."""
    dataset, size = data.validation, run.settings.batch_size_val or run.settings.batch_size
    assert dataset is not None
    modes = {module: module.training for module in model.modules()}
    model.eval()
    means: dict[str, Mean] = {}
    with random_state_kept(run.world.device):
        for indices, counts in data.once_each(range(len(dataset)), size):
            metrics = objective(data.collate(data.samples(dataset, indices)))
            add_into(means, metrics if counts else {})
    for module, was_training in modes.items():
        module.training = was_training
        if isinstance(module, FSDPModule):  # No backward pass came to do it.
            module.reshard()
    return {f"val_{name}": mean for name, mean in global_means(means, run.world.ranks).items()}
