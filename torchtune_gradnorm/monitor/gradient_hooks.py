"""Hooks that see this rank's own gradient of a parameter, before any reduction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle


class GradientHooks:
    """Calls `read(id(parameter), gradient)` in each backward pass while `is_active()`.

    Under FSDP2 the id is still that of the sharded parameter.
    """

    def __init__(
        self, model: nn.Module, read: Callable[[int, Tensor], None], is_active: Callable[[], bool]
    ) -> None:
        self._model, self._read, self._is_active = model, read, is_active
        self._hooked: set[Tensor] = set()
        self._slots: dict[nn.Module, list[tuple[nn.Module, str, int]]] = {}
        self._handles: list[RemovableHandle] = []

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Hook `parameters`, and under FSDP2 also the unsharded parameters, once they exist."""
        for parameter in parameters:
            self._hook(parameter, id(parameter))
        watched = set(parameters)
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                slots = [
                    (owner, name, id(parameter))
                    for owner in module.modules()
                    for name, parameter in owner.named_parameters(recurse=False)
                    if parameter in watched
                ]
                if module not in self._slots:
                    if not slots:
                        continue
                    # It runs after FSDP's own pre-hook, which swaps the unsharded parameters in.
                    hook = torch.compiler.disable(self._hook_unsharded)
                    self._handles.append(module.register_forward_pre_hook(hook))
                self._slots[module] = slots

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook_unsharded(self, module: nn.Module, _inputs: Any) -> None:
        if self._is_active():
            for owner, name, key in self._slots[module]:
                self._hook(getattr(owner, name), key)

    def _hook(self, parameter: Tensor, key: int) -> None:
        if parameter not in self._hooked and parameter.requires_grad:
            self._hooked.add(parameter)
            hook = functools.partial(self._on_gradient, key)
            self._handles.append(parameter.register_hook(hook))

    def _on_gradient(self, key: int, gradient: Tensor | None) -> None:
        if gradient is not None and self._is_active():
            self._read(key, gradient)
