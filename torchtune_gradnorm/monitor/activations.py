"""The `log_activations` values: each block's output, the attention logits and log Z.

Two hooks stay on the model. In a measured step they open the others for the length of one forward
pass, so a checkpoint's second run, which comes during backward, meets none.
"""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from torchtune_gradnorm.monitor.attention_logits import AttentionCalls, largest_logit
from torchtune_gradnorm.monitor.modules import is_compiled, named_modules
from torchtune_gradnorm.monitor.positions import Positions
from torchtune_gradnorm.monitor.reduce.devices import to_device
from torchtune_gradnorm.monitor.reduce.ranks import Ranks
from torchtune_gradnorm.monitor.schedule import Schedule
from torchtune_gradnorm.parsing import refusal

logger = logging.getLogger(__name__)

ATTENTION, LOG_Z = "activations/attention_logit_max", "activations/log_z"
COMPILE_FIX = "torch.compile hides the activations; turn one of the two off."

_MOST_LOGITS = 1 << 22  # Copied to float32 at once.
_WHY_LEFT_OUT = {
    ATTENTION: "it needs scaled_dot_product_attention (attn_implementation=sdpa)",
    LOG_Z: "it needs a causal language model that returns its logits whole",
}
_WHY_BLOCK_LEFT_OUT = "no pass with gradients gave one output for each position of the batch"


class ActivationStats:
    """Each series, a block or a metric, has a total, a count and a maximum on each rank."""

    def __init__(self, model: nn.Module, schedule: Schedule, ranks: Ranks) -> None:
        self._schedule, self._ranks = schedule, ranks
        self._hooks, self._during_pass = contextlib.ExitStack(), contextlib.ExitStack()
        self._positions: Positions | None = None  # Set during a measured pass.
        self._left_out: set[str] = set()
        self.clear()
        if not schedule.options.log_activations:
            return
        self._blocks = _blocks(model)
        _refuse_unfit(model, list(self._blocks), ranks)
        self._decoder = next((m for m in model.modules() if _is_causal_lm(m)), None)
        model = _network(model, self._blocks)

        # Functions and not methods, so that a deep copy of the model does not copy us.
        def begin(module: nn.Module, _args: Any, keywords: Any) -> None:
            if not torch.compiler.is_compiling() and module is model:
                self._begin_pass(keywords)

        def end(_module: nn.Module, _args: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                self._end_pass(output)

        self._hooks.enter_context(model.register_forward_pre_hook(begin, with_kwargs=True))
        self._hooks.enter_context(model.register_forward_hook(end, always_call=True))

    def take(self) -> dict[str, float]:
        """The global values since the last call. One all-reduce and one host sync."""
        series = [*self._blocks, ATTENTION, LOG_Z]
        table = torch.stack([self._pooled(name) for name in series])
        reduced = self._ranks.all_reduce_sum({"sums": table[:, :2]}, maxima=table[:, 2])
        self.clear()
        metrics, missing = {}, []
        rows = zip(series, reduced["sums"].tolist(), reduced["maxima"].tolist(), strict=True)
        for name, (total, count), largest in rows:
            if not count > 0:
                missing.append(name)
            elif name in self._blocks:
                metrics[f"activations/rms/{name}"] = math.sqrt(total / count)
                metrics[f"activations/abs_max/{name}"] = largest
            else:
                metrics[name] = largest if name == ATTENTION else total / count
        self._tell_once(missing)
        return metrics

    def clear(self) -> None:
        self._readings: dict[str, list[Tensor]] = {}
        self._during_pass.close()  # A KeyboardInterrupt ends a pass without its hook.

    def close(self) -> None:
        self.clear()
        self._hooks.close()

    def _begin_pass(self, keywords: Mapping[str, Any]) -> None:
        schedule, during = self._schedule, self._during_pass
        if schedule.is_paused or not schedule.wants_activations or not torch.is_grad_enabled():
            return
        self._positions = Positions.of_call(keywords, is_causal_lm=self._decoder is not None)
        for name, block in self._blocks.items():
            hook = functools.partial(self._read_block, name)
            during.enter_context(block.register_forward_hook(hook))
        # The recipes pick the targets' rows in a hook on the last norm, between these two.
        normed: list[Tensor] = []
        self._normed = normed
        if isinstance(norm := getattr(self._decoder, "norm", None), nn.Module):
            for first in (True, False):
                during.enter_context(
                    norm.register_forward_hook(lambda *call: normed.append(call[2]), prepend=first)
                )
        during.callback(normed.clear)
        if type(keywords.get("mask")).__name__ != "BlockMask":  # Flex attention would recompile.
            during.enter_context(AttentionCalls(self._read_attention))

    def _end_pass(self, output: Any) -> None:
        if self._positions:
            selected = bool(self._normed) and self._normed[0] is not self._normed[-1]
            self._during_pass.close()
            if self._decoder is not None and output is not None:
                self._read_logits(output, selected)
            self._positions = None

    def _read_block(self, name: str, _block: nn.Module, _args: Any, output: Any) -> None:
        assert self._positions
        output = output[0] if isinstance(output, tuple | list) else output
        if not _is_whole(output):
            return self._spoil(name)
        with _aside(output.device):
            if (counts := self._positions.counts_in(output.shape[:-1], output.device)) is None:
                return self._spoil(name)
            live, wide = counts > 0, torch.promote_types(output.dtype, torch.float32)
            norms = torch.linalg.vector_norm(output, dim=-1, dtype=wide).where(live, 0)
            largest = torch.maximum(output.amax(-1), -output.amin(-1)).where(live, 0).amax()
            squares = self._exact(norms).square() * self._exact(counts)
            return self._add(name, squares.sum(), counts.sum() * output.shape[-1], largest)

    def _read_attention(self, call: dict[str, Any]) -> None:
        assert self._positions
        query = call["query"]
        if not _is_whole(query) or query.ndim != 4:
            return self._spoil(ATTENTION)
        with _aside(query.device):
            # Queries that are not the batch's positions, such as an image's, do not count.
            if (live := self._positions.live_in(query.shape[::2], query.device)) is not None:
                self._add(ATTENTION, live.new_zeros(()), live.sum(), largest_logit(call, live))
        return None

    def _read_logits(self, output: Any, selected: bool) -> None:
        assert self._positions
        logits: Any = output.get("logits") if isinstance(output, Mapping) else output
        chunks = logits if isinstance(logits, list) else [logits]
        if not all(_is_whole(chunk) and chunk.ndim == 3 for chunk in chunks):
            return self._spoil(LOG_Z)
        with _aside(chunks[0].device):
            step = max(_MOST_LOGITS // (len(chunks[0]) * chunks[0].shape[2]), 1)
            parts = [part for chunk in chunks for part in chunk.split(step, dim=1)]
            log_z = torch.cat([part.float().logsumexp(-1) for part in parts], dim=1)
            if (targets := self._positions.targets_in(log_z.shape, log_z.device, selected)) is None:
                return self._spoil(LOG_Z)
            total = self._exact(log_z.where(targets, 0)).sum()
            return self._add(LOG_Z, total, targets.sum(), total.new_zeros(()))

    def _exact(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self._ranks.device).double()

    def _add(self, name: str, total: Tensor, count: Tensor, largest: Tensor) -> None:
        reading = torch.stack([self._exact(value) for value in (total, count, largest)])
        self._readings.setdefault(name, []).append(reading)

    def _spoil(self, name: str) -> None:
        """A NaN count reaches all ranks: a value from some of the passes would not be global."""
        with _aside(self._ranks.device):
            self._add(name, *torch.full((3,), math.nan))

    def _pooled(self, name: str) -> Tensor:
        nothing = self._exact(torch.tensor([0, 0, -math.inf]))
        readings = torch.stack([nothing, *self._readings.get(name, ())])
        return torch.cat([readings[:, :2].sum(0), readings[:, 2:].amax(0)])

    def _tell_once(self, missing: list[str]) -> None:
        if not (new := [name for name in missing if name not in self._left_out]):
            return
        if len(missing) == len(self._blocks) + 2:
            if "" in self._left_out:
                return
            new, told = [""], ["this step, as no pass with gradients and targets called the model"]
        else:
            blocks = [name for name in new if name in self._blocks]
            told = [f"{', '.join(blocks)}, as {_WHY_BLOCK_LEFT_OUT}"] if blocks else []
            told += [f"{name}, as {why}" for name, why in _WHY_LEFT_OUT.items() if name in new]
        self._left_out.update(new)
        if self._ranks.is_rank_zero:
            logger.warning("log_activations leaves out %s.", "; and ".join(told))


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Out of sight of autograd, of autocast, and of a checkpoint that counts operations."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), _disable_current_modes():
        yield


def _is_whole(value: Any) -> bool:
    """Whether it is a tensor of activations that this rank holds all of."""
    is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return is_plain and value.is_floating_point() and value.ndim > 0 and value.numel() > 0


def _is_causal_lm(module: nn.Module) -> bool:
    """By name, since the monitor imports neither torchtune nor transformers."""
    names = [kind.__name__ for kind in type(module).__mro__ if not kind.__name__.startswith("Peft")]
    return any(n.endswith(("TransformerDecoder", "ForCausalLM", "LMHeadModel")) for n in names)


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the outermost numbered lists, each with its wrappers."""
    blocks: dict[str, nn.Module] = {}
    for name, module in named_modules(model):
        is_member = re.fullmatch(r"(?:(?!\d+\.)[^.]+\.)*\d+", name)
        if is_member and module not in blocks.values():
            blocks.setdefault(name, module)
    return blocks


def _network(model: nn.Module, blocks: Mapping[str, nn.Module]) -> nn.Module:
    """What a pass calls. A LightningModule's `training_step` may go past its own `forward`."""
    if hasattr(model, "training_step"):
        for child in model.children():
            is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
            if not is_list and set(blocks.values()) <= set(child.modules()):
                return child
    return model


def _refuse_unfit(model: nn.Module, blocks: list[str], ranks: Ranks) -> None:
    everyone = ranks.all_gather_object((blocks, any(map(is_compiled, model.modules()))))
    fixes = {
        COMPILE_FIX: any(compiled for _, compiled in everyone),
        "the ranks hold different blocks, as pipeline stages do; turn it off.": (
            any(theirs != blocks for theirs, _ in everyone)
        ),
        "the model has no numbered blocks, such as layers.0; turn it off.": not blocks,
    }
    for fix in filter(fixes.get, fixes):
        raise refusal("log_activations", True, fix)
