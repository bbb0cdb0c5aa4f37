"""Leaving out padding and prompts changes no logit and no gradient, in any model family."""

import importlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from torchtune.data import padded_collate_sft
from torchtune.models.llama3_1 import llama3_1

from torchtune_gradnorm.training import Batch
from torchtune_gradnorm.training.models.logits import logits_at
from torchtune_gradnorm.training.models.unpadded import allow_unpadded, unpadded_inputs

from runs import SHAPE

FAMILIES = ["llama2", "llama3_1", "mistral", "phi3", "qwen2", "gemma", "gemma2"]


def build(family):
    builders = importlib.import_module(f"torchtune.models.{family}._component_builders")
    extra = {"head_dim": 8} if "gemma" in family else {}
    model = getattr(builders, family)(**SHAPE | extra | {"max_seq_len": 20})
    allow_unpadded(model)
    return model


def batch_of(rows, prefix=0):
    """Each row is a length, and the span of its targets. The first `prefix` tokens are equal."""
    samples = []
    for length, first, last in rows:
        tokens = torch.randint(3, 100, [length]).tolist()
        tokens[:prefix] = range(3, 3 + min(prefix, length))
        labels = [token if first <= at <= last else -100 for at, token in enumerate(tokens)]
        samples.append({"tokens": tokens, "labels": labels})
    return Batch.from_collated(padded_collate_sft(samples), -100, torch.device("cpu"), pairs=False)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=8)
@given(rows=st.lists(st.tuples(*[st.integers(1, 20)] * 3), max_size=4))
def test_same_logits_and_gradients_as_the_padded_model(family, rows):
    model, batch = build(family), batch_of([*rows, (20, 1, 5)])
    assert (unpadded_inputs(model, batch) is None) == (family == "gemma2")  # Its own attention.
    assert_like_the_padded_model(model, batch)


def assert_like_the_padded_model(model, batch):
    ours = logits_at(model, batch, batch.positions, chunks=0)[0]
    padded = model(**batch.inputs).flatten(0, 1)[batch.positions]
    found, expected = (
        (logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters())))
        for logits in (ours, padded)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=20)
@given(
    rows=st.lists(st.tuples(st.integers(12, 20), st.integers(1, 12), st.just(20)), max_size=3),
    prefix=st.integers(0, 20),
)
def test_tokens_that_all_rows_begin_with_run_once_and_change_nothing(rows, prefix):
    rows = [*rows, (20, 9, 20), (10, 8, 9)]
    model, batch = build("llama3_1"), batch_of(rows, prefix)
    if all(first < length for length, first, _ in rows):
        assert batch.shared == min(prefix, *(first - 1 for _, first, _ in rows))
    assert_like_the_padded_model(model, batch)


def test_padding_costs_no_projection():
    model = build("llama3_1")

    def multiplications(rows):
        batch = batch_of(rows)
        with FlopCounterMode(display=False) as counter:
            logits_at(model, batch, batch.positions, chunks=0).sum().backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    assert multiplications([(20, 1, 20), (4, 1, 4)]) == multiplications([(20, 1, 11)] * 2)


def test_a_model_with_parts_of_the_users_own_keeps_its_padding():
    class WithPositions(torch.nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens) + torch.arange(tokens.shape[1])[:, None].sin()

    model, batch = llama3_1(**SHAPE), batch_of([(20, 1, 20), (4, 1, 4)])
    model.tok_embeddings = WithPositions(131, 32)
    allow_unpadded(model)
    padded = model(**batch.inputs).flatten(0, 1)[batch.positions]
    torch.testing.assert_close(logits_at(model, batch, batch.positions, chunks=0)[0], padded)


def test_a_sequence_that_is_too_long_gets_the_models_own_error():
    batch = batch_of([(21, 1, 21), (2, 1, 2)])
    with pytest.raises(ValueError, match="max_seq_len"):
        logits_at(build("llama3_1"), batch, batch.positions, chunks=0)
