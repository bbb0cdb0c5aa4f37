"""A small language model that can be cut into stages, and what float64 makes of its training."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import oracle

VOCABULARY, WIDTH, HIDDEN, LENGTH = 11, 8, 12, 5
LAYERS, STEPS, MICRO_BATCHES, SAMPLES, LIMIT = 6, 3, 4, 2, 0.1
OPTIONS = {"log_layer_norms": True, "log_optimizer_metrics": True, "log_noise_scale": True}


def adamw(parameters):
    return torch.optim.AdamW(parameters, 1e-3, eps=1e-4, weight_decay=0.01)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def layers():
    torch.manual_seed(0)
    blocks = [Block() for _ in range(LAYERS - 2)]
    return [nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY, bias=False)]


def batch(step, replica, *, masked=True):
    """A replica's tokens and labels. Masks give its micro-batches unequally many targets."""
    generator = torch.Generator().manual_seed(100 * step + replica)
    tokens = torch.randint(VOCABULARY, (MICRO_BATCHES * SAMPLES, LENGTH), generator=generator)
    labels = (tokens + 1) % 4
    for row in range(len(labels) * masked):
        labels[row, : (row // 2 + replica) % 3] = -100
    return tokens, labels


def micro_batches(step, replica, **keywords):
    return list(
        zip(*(part.split(SAMPLES) for part in batch(step, replica, **keywords)), strict=True)
    )


def summed_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def targets(labels):
    return int((labels != -100).sum())


def truth(model, replicas, *, masked=True, steps=range(STEPS), limit=LIMIT):
    """The metrics of each step of `model`, whole and in float64. Unmasked, noise is by sample."""
    model = model.double()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    noise, experts = [], []

    def objective(_, group):
        return {"loss": (summed_loss(model(group[0]), group[1]), targets(group[1]))}

    def groups_of_each_step():
        for step in steps:
            groups = [g for r in range(replicas) for g in micro_batches(step, r, masked=masked)]
            counts = [targets(labels) if masked else SAMPLES for _, labels in groups]
            gradients = []
            for group, count in zip(groups, counts, strict=True):
                total, weight = objective(None, group)["loss"]
                parts = torch.autograd.grad(total * count / weight, [*trained.values()])
                gradients.append(parts)
            flat = [torch.cat([part.flatten() for part in parts]) for parts in gradients]
            noise.append(oracle.noise_terms(flat, counts))
            means = (sum(parts) / sum(counts) for parts in zip(*gradients, strict=True))
            experts.append(_expert_metrics(dict(zip(trained, means, strict=True))))
            yield groups

    history = oracle.train(
        SimpleNamespace(trained=trained), groups_of_each_step(), objective, limit=limit
    )
    for done, metrics in enumerate(history, start=1):
        weights = [math.comb(t + 3, 3) for t in range(done)]
        for key in noise[0]:
            metrics[key] = sum(w * n[key] for w, n in zip(weights, noise, strict=False)) / sum(
                weights
            )
        metrics |= experts[done - 1]
    return history


def _expert_metrics(gradients):
    metrics = {}
    for name, gradient in gradients.items():
        if gradient.ndim == 3:
            norms = [oracle.norm(expert) for expert in gradient]
            metrics[f"l2_norm/expert_min/{name}"] = min(norms)
            metrics[f"l2_norm/expert_max/{name}"] = max(norms)
            metrics[f"idle_experts/{name}"] = norms.count(0)
    return metrics


def without_noise(history):
    return [{k: v for k, v in step.items() if "noise" not in k} for step in history]


def renamed(history, rename):
    """`rename` gives a parameter's name in the log."""

    def key_of(key):
        prefix, _, name = key.rpartition("/")
        return f"{prefix}/{rename(name)}" if name[0].isdigit() else key

    return [{key_of(key): value for key, value in step.items()} for step in history]


class StackedExperts(nn.Module):
    """Four experts in one tensor, of which the last is never chosen.

    With a `group`, `experts` holds this rank's, and all ranks' tokens come to them.
    """

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH) * 0.3)
        self.group = None

    def forward(self, x):
        weights = getattr(self.experts, "to_local", lambda: self.experts)()
        first, shape = 0, x.shape
        if self.group:
            from torch.distributed.nn.functional import all_reduce

            first, slots = (
                self.group.rank() * len(weights),
                [torch.zeros_like(x)] * self.group.size(),
            )
            slots[self.group.rank()] = x
            x = all_reduce(torch.stack(slots), group=self.group)
        chosen = torch.arange(LENGTH)[:, None] % 3
        y = sum((x @ w).tanh() * (chosen == first + n) for n, w in enumerate(weights))
        return (
            (x + all_reduce(y, group=self.group))[self.group.rank()]
            if self.group
            else (x + y).view(shape)
        )


def expert_model():
    embedding, block, *_, output = layers()
    return nn.Sequential(embedding, block, StackedExperts(), output)
