"""Imported by the fork server, so that no rank pays for the imports and the compiled loops."""

import gc
import importlib
import importlib.util

import torch

from torchtune_gradnorm import GradMonitor

for _name in (
    *("pytest", "hypothesis", "kagglehub", "torch.distributed.run", "parts", "runs"),
    *("torchtune_gradnorm.training", "peft", "transformers.trainer"),
    *("transformers.models.llama.modeling_llama", "tensorboard.backend.event_processing"),
):
    if importlib.util.find_spec(_name.partition(".")[0]):
        importlib.import_module(_name)

_model = torch.nn.Linear(1, 1)
# No backward pass: autograd's threads do not survive a fork.
_model.weight.grad, _model.bias.grad = torch.ones(1, 1), torch.ones(1)
GradMonitor(_model, torch.optim.AdamW(_model.parameters()), log_optimizer_metrics=True).step()
gc.freeze()  # A collection in a rank would copy all these pages.
