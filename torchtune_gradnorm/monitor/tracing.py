"""Finding the module in which a pass first makes a value that is not finite.

Forward hooks check what enters and leaves each module. They also give each new autograd node to
the module that was running, and hook it. Hooks on tensors would not do for the backward pass: they
see the sum of all consumers' gradients, and so cannot tell which consumer broke it.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtune_gradnorm.monitor.modules import is_compiled, named_modules
from torchtune_gradnorm.monitor.reduce.shards import local_shard
from torchtune_gradnorm.records.origin import INPUT, LOSS, MODEL

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Finding(NamedTuple):
    checks_before: int  # Orders the findings of ranks that pass values to each other.
    direction: str
    module: str | None


@dataclass
class _Call:
    name: str | None
    # A -inf among activations may be a mask or an overflow, so a NaN made of it has no sure source.
    has_minus_inf: bool = False


class Tracer:
    """While it is open, it keeps the `first` finding. Each check waits for the device."""

    def __init__(self, model: nn.Module) -> None:
        self.first: Finding | None = None
        self._checks = 0
        self._calls = [_Call(LOSS)]
        self._mark = object()  # In the nodes' metadata: a set of nodes would keep graphs alive.
        self._undo = contextlib.ExitStack()
        self._names: dict[nn.Module, list[str]] = {}
        for name, module in named_modules(model):
            self._names.setdefault(module, []).append(name)

    def __enter__(self) -> "Tracer":
        for module in self._names:
            if call := module._compiled_call_impl:  # Its own hooks are compiled with it.
                module._compiled_call_impl = functools.partial(self._around, module, call)
                self._undo.callback(setattr, module, "_compiled_call_impl", call)
            else:
                # A checkpoint ends its second run early, by an exception.
                for handle in (
                    module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True),
                    module.register_forward_hook(self._leave, always_call=True),
                ):
                    self._undo.callback(handle.remove)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def check_loss(self, loss: Tensor) -> None:
        """Call it before `loss.backward()`."""
        self._check_forward(loss, self._calls[0])
        self._calls[0].has_minus_inf = False

    def _around(self, module: nn.Module, call: Any, /, *args: Any, **keywords: Any) -> Any:
        self._enter(module, args, keywords)
        output = None
        try:
            output = call(*args, **keywords)
        finally:
            self._leave(module, args, output)
        return output

    def _enter(self, module: nn.Module, args: Any, keywords: Any) -> None:
        if torch.compiler.is_compiling():
            return
        caller, names = self._calls[-1], self._names[module]
        name = next((n for n in names if n.startswith(f"{caller.name}.")), names[0])
        is_input = not name and len(self._calls) == 1
        has_minus_inf = self._check_forward((args, keywords), _Call(INPUT) if is_input else caller)
        # Of a model compiled as a whole we cannot tell its own code from its modules'.
        self._calls.append(_Call(name or (None if is_compiled(module) else MODEL), has_minus_inf))

    def _leave(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            has_minus_inf = self._check_forward(output, self._calls.pop())
            self._calls[-1].has_minus_inf |= has_minus_inf

    def _check_forward(self, values: Any, maker: _Call) -> bool:
        """Returns whether an activation holds -inf. A constant mask is no activation."""
        has_minus_inf = False
        for tensor in () if self.first else _tensors(values):
            self._checks += 1
            low, high = _range(tensor)
            if not high < math.inf:
                module = None if maker.has_minus_inf else maker.name
                self.first = Finding(self._checks, "forward", module)
                break
            has_minus_inf |= low == -math.inf and tensor.requires_grad
            self._hook_new_nodes(tensor, maker.name)
        return has_minus_inf

    def _hook_new_nodes(self, tensor: Tensor, module: str | None) -> None:
        nodes: list[Any] = [tensor.grad_fn]
        while nodes:
            node = nodes.pop()
            if node is not None and node.metadata.get(__name__) is not self._mark:
                node.metadata[__name__] = self._mark
                handle = node.register_hook(functools.partial(self._check_backward, module))
                self._undo.callback(handle.remove)
                nodes += [earlier for earlier, _ in node.next_functions]

    def _check_backward(self, module: str | None, made: Any, received: Any) -> None:
        for gradient in () if self.first else _tensors((received, made)):
            self._checks += 1
            if not all(map(math.isfinite, _range(gradient))):
                self.first = Finding(self._checks, "backward", module)
                break


def _tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        if values.dtype in _FLOATS and values.layout == torch.strided:
            yield values
    elif isinstance(values, Mapping | list | tuple):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from _tensors(value)


def _range(tensor: Tensor) -> tuple[float, float]:
    """The least and the largest of this rank's values. Both are NaN if any value is."""
    values = local_shard(tensor).detach()
    return (float(values.amin()), float(values.amax())) if values.numel() else (0.0, 0.0)
