"""What a forward pass changes besides gradients: the random state and the buffers."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn


class RandomState:
    """Python's, NumPy's and torch's generators as they are now. It waits for no device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        if device.type != "cpu":
            self._on_device = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._host[0])
        np.random.set_state(self._host[1])
        torch.set_rng_state(self._host[2])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what passes through `model` do to its buffers, in place or by replacing them."""
    slots = [(module, dict(module._buffers)) for module in model.modules()]
    values = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for module, buffers in slots:
            module._buffers.update(buffers)
        for buffer, value in values:
            if not torch.equal(buffer, value):  # An expanded constant cannot be written to.
                buffer.detach().copy_(value)
