"""Finding the sample behind a skipped step, by running parts of that step again."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchtune_gradnorm.monitor import clip_grad_norm_
from torchtune_gradnorm.monitor.guards import LARGEST_USABLE_NORM
from torchtune_gradnorm.monitor.origin import ReplayBudget
from torchtune_gradnorm.monitor.reduce.means import Mean, add_into, global_means
from torchtune_gradnorm.records.incident import Incident
from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.data.loader import Data
from torchtune_gradnorm.training.data.prefetch import Sample
from torchtune_gradnorm.training.data.rows import is_pack
from torchtune_gradnorm.training.randomness import random_state_kept
from torchtune_gradnorm.training.run import Run

TEXT_LENGTH = 200
_UNUSUAL_LOSS = 3  # Times the mean loss of other samples.


class Replayer:
    """A replay halves the step's samples until one is left, at the cost of about three steps."""

    def __init__(
        self, run: Run, model: nn.Module, data: Data, summed_loss: Callable[[Batch], Any]
    ) -> None:
        self._run, self._model, self._data, self._summed_loss = run, model, data, summed_loss
        self.budget = ReplayBudget()

    def explain(self, incident: Incident, indices: Sequence[int], weight: int) -> Incident:
        """On all ranks: `incident` with its `replay` and `culprit`. It zeroes the gradients."""
        if self._run.journal.verdict and self._run.journal.verdict.is_trouble:
            return dataclasses.replace(incident, replay="unstable")
        if not self.budget.take(incident.step):
            return dataclasses.replace(incident, replay="over_budget")
        self._model.zero_grad(set_to_none=True)
        with random_state_kept(self._run.world.device):
            samples = self._data.samples(self._data.train, indices)
            at = self._largest_gradient(samples)
            suspect, others = samples[at], samples[:at] + samples[at + 1 :]
            found = {"index": indices[at]}
            if is_pack(suspect):
                sequences = self._unpack(suspect)
                part = self._largest_gradient(sequences)
                rows = self._data.packed_rows.of_pack(indices[at], suspect)
                found = {"index": rows[part], "pack": indices[at]}
                suspect, others = sequences[part], others + sequences[:part] + sequences[part + 1 :]

            # To be at fault a sample must carry the incident, and the step be sound without it.
            bar = weight * (incident.norm or LARGEST_USABLE_NORM) / 2
            is_carried = self._norm([suspect]) >= bar > self._norm(others)
            if is_carried and (incident.kind == "nonfinite" or self._is_unusual(suspect, others)):
                shows_text = self._run.settings.options.store_sample_text
                culprit = found | ({"text": self._text(suspect)} if shows_text else {})
                return dataclasses.replace(incident, replay="culprit", culprit=culprit)
            return dataclasses.replace(incident, replay="no_culprit")

    def _is_unusual(self, suspect: Sample, others: Sequence[Sample]) -> bool:
        """Any sample can meet a steep spot in the weights. A bad one is also hard to predict."""
        if len(others) < 3:  # Too few to tell what is usual.
            size = len(self._data.train)
            others = self._data.samples(self._data.train, range(0, size, max(size // 8, 1)))
        return self._mean_loss([suspect]) >= _UNUSUAL_LOSS * self._mean_loss(others)

    def _mean_loss(self, samples: Sequence[Sample]) -> float:
        means = {"loss": Mean(0.0, 0.0)}
        for part, counts in self._data.once_each(samples, self._run.settings.batch_size):
            loss = self._summed_loss(batch := self._data.collate(part))
            (loss * 0).backward()  # FSDP reshards in backward.
            add_into(means, {"loss": Mean(loss, batch.weight)} if counts else {})
        self._model.zero_grad(set_to_none=True)
        return global_means(means, self._run.world.ranks).get("loss", 0.0)

    def _largest_gradient(self, samples: Sequence[Sample]) -> int:
        low, high = 0, len(samples)
        while high - low > 1:
            middle = (low + high) // 2
            if self._norm(samples[low:middle]) >= self._norm(samples[middle:high]):
                high = middle
            else:
                low = middle
        return low

    def _norm(self, samples: Sequence[Sample]) -> float:
        """Of the summed gradient of `samples`. NaN counts as infinite."""
        scale = self._run.world.dp_size
        for part, counts in self._data.once_each(samples, self._run.settings.batch_size):
            (self._summed_loss(self._data.collate(part)) * (scale if counts else 0)).backward()
        norm = float(
            clip_grad_norm_([p for p in self._model.parameters() if p.requires_grad], math.inf)
        )
        self._model.zero_grad(set_to_none=True)
        return math.inf if math.isnan(norm) else norm

    def _unpack(self, pack: Sample) -> list[Sample]:
        """Each sequence of `pack`, alone in a pack of the same length."""
        length = len(pack["tokens"])
        starts = sorted({0, *(pack["input_pos"] == 0).nonzero().flatten().tolist()})
        fillers = {"tokens": self._data.tokenizer.pad_id, "labels": self._data.ignore_index}
        return [
            {
                key: F.pad(pack[key][start:stop], (0, length - stop + start), value=filler)
                for key, filler in (fillers | {"input_pos": 0}).items()
            }
            | {"seq_lens": torch.tensor([length])}
            for start, stop in itertools.pairwise([*starts, length])
        ]

    def _text(self, sample: Sample) -> str:
        tokens: Any = sample.get("tokens", sample.get("chosen_input_ids"))
        ids = [int(token) for token in tokens[:TEXT_LENGTH]]
        return getattr(self._data.tokenizer, "decode", str)(ids)[:TEXT_LENGTH]
