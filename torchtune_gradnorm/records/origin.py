"""Where a value that is not finite began, in words."""

from collections.abc import Mapping
from typing import Any

# What `origin["module"]` holds for the places that have no module's name.
INPUT, MODEL, LOSS = "(input)", "(model)", "(loss)"

_PLACES = {INPUT: "the model's input", MODEL: "the model's top-level code", LOSS: "the loss"}
_RECURS = {
    True: "It recurs on a replay, so the cause is the data or the numerics",
    False: "It does not recur on a replay, so suspect the hardware or a non-deterministic kernel",
}
_NOT_REPLAYED = {
    "budget": "the run's replays are used up for now",
    "optimizer_in_bwd": "optimizer_in_bwd has already changed the weights",
    "deepspeed": "DeepSpeed steps within its backward call",
    "loss_scaler": "an fp16 loss scaler holds the step's state",
    "trainer": "this Trainer's micro-batches cannot be run twice",
}


def describe_origin(origin: Mapping[str, Any] | None) -> str | None:
    """One or more sentences without the last full stop, from an incident's `origin`."""
    if not origin:
        return None
    sentences = [_RECURS.get(origin.get("recurs")), _where(origin)]  # type: ignore[arg-type]
    if reason := _NOT_REPLAYED.get(origin.get("not_replayed", "")):
        sentences.append(f"Whether it recurs is not known, as {reason}")
    return ". ".join(filter(None, sentences)) or None


def _where(origin: Mapping[str, Any]) -> str | None:
    module, direction = origin.get("module"), origin.get("direction")
    parts = []
    if module == INPUT:
        parts.append(f"in {_PLACES[INPUT]}")
    elif direction:
        of = f" of {_PLACES.get(module, module)}" if module else ""
        parts.append(f"in the {direction} pass{of}")
    ranks, world_size = origin.get("ranks") or [], origin.get("world_size")
    if origin.get("rank") is not None and world_size != 1:
        parts.append(f"on rank {origin['rank']}")
    sentences = [f"It began {' '.join(parts)}"] if parts else []
    if len(ranks) > 1:
        which = "all ranks" if len(ranks) == world_size else f"ranks {', '.join(map(str, ranks))}"
        sentences.append(f"It was on {which} before their gradients were reduced")
    return ". ".join(sentences) or None
