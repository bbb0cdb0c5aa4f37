"""A GPU that is not there. Each of its tensors is a fake CUDA one, with a twin on the CPU.

The fake one makes code take its CUDA branches, and fails where devices are mixed. The twin holds
the values. It needs a build of torch with CUDA.
"""

from collections import Counter

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, CPU = torch.device("cuda", 0), torch.device("cpu")


def _on_cpu(value):
    if isinstance(value, torch.device):
        return CPU
    return value.twin if isinstance(value, FakeTensor) else value


class FakeGpu(TorchDispatchMode):
    """`launches` counts the operations on the device, and `reads` those that the host waits for."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.clear()

    def clear(self):
        self.launches, self.reads, self.norm_dtypes = Counter(), 0, []

    def __enter__(self):
        self._fake.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._fake.__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.__name__
        if operation is torch.ops.prim.device.default:
            return args[0].fake_device
        with unset_fake_temporarily():
            values = operation(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
        target = getattr(kwargs.get("device"), "type", None)
        if target != "cuda" and FakeTensor not in map(type, tree_leaves((args, kwargs))):
            return values
        if target == "cpu" or name.startswith("_local_scalar_dense"):
            is_read = name.startswith(("_to_copy", "_local_scalar_dense"))
            self.reads += is_read and not kwargs.get("non_blocking")
            return values
        if not (operation.is_view or "empty" in name):
            self.launches[name] += 1
        if name.startswith("_foreach_norm"):
            self.norm_dtypes.append(args[2])
        results = operation(*args, **kwargs)
        for result, twin in zip(tree_leaves(results), tree_leaves(values), strict=True):
            if isinstance(result, FakeTensor):
                result.twin = twin
        return results
