"""A model's modules: their plain names, and which of them torch.compile has taken over."""

from collections.abc import Iterator

from torch import nn

from torchtune_gradnorm.monitor.names import clean_name


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Outermost first, down to the compiled ones. A wrapper has the name of what it wraps.

    A shared module comes once under each of its names.
    """
    yield name, module
    if not is_compiled(module):
        replicates = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        for key, child in module._modules.items():
            if child is not None:
                path = name if replicates else clean_name(f"{name}.{key}").lstrip(".")
                yield from named_modules(child, path)


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()` or `torch.compile(module)`. Hooks in it are ignored or recompile it."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules
