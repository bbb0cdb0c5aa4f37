"""Components that test configs name."""

import math
import random
import sqlite3
import sys
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
from torchtune.datasets import PackedDataset
from torchtune.models.llama3 import base_llama_tp_plan
from torchtune.modules.loss import CEWithChunkedOutputLoss

from torchtune_gradnorm.demo import RandomStart

POISON = 127  # A target that makes `PoisonedLoss` blow up.


def samples(size, seed=0, masked=(), poisoned=(), first_label=False, system=()):
    """Unequal lengths, with prompts of unequal lengths."""
    rng, rows = random.Random(seed), []
    for index in range(size):
        tokens = [rng.randrange(3, 100) for _ in range(rng.randint(6, 30))]
        tokens[-1] = POISON if index in poisoned else tokens[-1]
        prompt = rng.randint(1, 4)
        prompt = len(tokens) if index in masked else 0 if first_label else prompt
        labels = [-100] * (len(system) + prompt) + tokens[prompt:]
        rows.append({"tokens": [*system, *tokens], "labels": labels})
    return rows


def pairs(size, seed=0):
    return [
        {
            f"{side}_{key}": row[source]
            for side, row in zip(("chosen", "rejected"), pair, strict=True)
            for key, source in (("input_ids", "tokens"), ("labels", "labels"))
        }
        for pair in zip(samples(size, seed), samples(size, seed + 100), strict=True)
    ]


def dataset(tokenizer, packed=False, **keywords):
    rows = samples(**keywords)
    return PackedDataset(rows, max_seq_len=64) if packed else rows


def preference_dataset(tokenizer, **keywords):
    return pairs(**keywords)


class PoisonedLoss(CEWithChunkedOutputLoss):
    def __init__(self, factor=math.nan):
        super().__init__(num_output_chunks=2)
        self.factor = factor

    def forward(self, logits, labels):
        return super().forward(logits, labels) * (self.factor if (labels == POISON).any() else 1)


def sequence_parallel_plan():
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput
    from torch.distributed.tensor.parallel import SequenceParallel as Sequence

    class SplitThenNorm(Sequence):
        def _apply(self, module, mesh):
            split = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
            return super()._apply(split._apply(module, mesh), mesh)

    output = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    return base_llama_tp_plan() | {"norm": SplitThenNorm(), "output": output}


def vision_model(**_):
    # Only the image transform needs torchvision, and the images here are tensors already.
    for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"):
        sys.modules.setdefault(name, MagicMock())
    from torchtune.models.llama3_2_vision import llama3_2_vision_decoder, llama3_2_vision_encoder
    from torchtune.modules.model_fusion import DeepFusionModel

    encoder = llama3_2_vision_encoder(
        patch_size=4, num_heads=2, clip_embed_dim=16, clip_num_layers=2, clip_hidden_states=[0],
        decoder_embed_dim=32, num_layers_projection=1, tile_size=8, max_num_tiles=2, in_channels=3,
    )  # fmt: skip
    decoder = llama3_2_vision_decoder(
        vocab_size=128, num_layers=2, fusion_interval=1, num_special_tokens=2, num_heads=4,
        num_kv_heads=2, embed_dim=32, max_seq_len=64, encoder_max_seq_len=32,
    )  # fmt: skip
    return DeepFusionModel(decoder, encoder, encoder_trainable=True, decoder_trainable=True)


def vision_dataset(tokenizer, size):
    generator = torch.Generator().manual_seed(0)
    return [
        row
        | {
            "encoder_input": {
                "images": [torch.randn(2, 3, 8, 8, generator=generator)],
                "aspect_ratio": [torch.tensor([1, 2])],
            },
            "encoder_mask": [torch.ones(len(row["tokens"]), 10, dtype=torch.bool)],
        }
        for row in samples(size)
    ]


def vision_checkpointer(output_dir):
    torch.manual_seed(0)
    weights = {k: torch.randn_like(v) * 0.2 for k, v in vision_model().state_dict().items()}
    return SimpleNamespace(
        load_checkpoint=lambda: {"model": weights}, save_checkpoint=lambda *_, **__: None
    )


class Watched(torch.optim.AdamW):
    """Calls `at_step(number, optimizer)` after each step of this process."""

    at_step = None

    def step(self):
        super().step()
        self.steps = getattr(self, "steps", 0) + 1
        if Watched.at_step:
            Watched.at_step(self.steps, self)


class Wrecking(torch.optim.AdamW):
    """Adds large noise to the weights after these steps of this process."""

    def __init__(self, params, at, **keywords):
        super().__init__(params, **keywords)
        self.at, self.steps = list(at), 0

    @torch.no_grad()
    def step(self):
        super().step()
        self.steps += 1
        for weight in self.param_groups[0]["params"] if self.steps in self.at else ():
            local = getattr(weight, "_local_tensor", weight)
            local.add_(torch.randn_like(local), alpha=0.3)


class Augmented:
    """Each read changes a token, at random and by all three generators."""

    def __init__(self, tokenizer, size):
        self.rows = samples(size)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        token = 3 + random.randrange(30) + np.random.randint(30) + int(torch.randint(30, ()))
        return self.rows[index] | {"tokens": [token, *self.rows[index]["tokens"][1:]]}


class InSqlite:
    """A connection serves only the thread that made it."""

    def __init__(self, tokenizer, size):
        self.rows, self.connection = samples(size), sqlite3.connect(":memory:")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[self.connection.execute("select ?", [index]).fetchone()[0]]


class BrokenLogger:
    def log_config(self, *_, **__):
        raise ConnectionError("the server is down")

    log_dict = close = log_config


class SlowStart(RandomStart):
    def save_checkpoint(self, *args, **keywords):
        time.sleep(8)
        super().save_checkpoint(*args, **keywords)
