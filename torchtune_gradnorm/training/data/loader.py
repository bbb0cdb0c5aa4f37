"""The datasets, and which samples go to which step, rank and micro-batch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from omegaconf import ListConfig
from torchtune.data import CROSS_ENTROPY_IGNORE_IDX, padded_collate_dpo, padded_collate_packed
from torchtune.datasets import ConcatDataset

from torchtune_gradnorm.errors import SettingError
from torchtune_gradnorm.parsing import is_unset, refusal
from torchtune_gradnorm.training.config import components
from torchtune_gradnorm.training.data.batch import Batch
from torchtune_gradnorm.training.data.digest import digest
from torchtune_gradnorm.training.data.prefetch import Prefetcher, Sample
from torchtune_gradnorm.training.data.row_checks import check_rows
from torchtune_gradnorm.training.data.rows import PackedRows, is_pack
from torchtune_gradnorm.training.data.stock_tokenizers import corrected
from torchtune_gradnorm.training.progress import Progress
from torchtune_gradnorm.training.randomness import draws_random_numbers
from torchtune_gradnorm.training.run import Run


def chunk[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class _StepsToCome(list[Sequence[int]]):
    """A loop over them follows the run's progress, and so goes back when a rollback does."""

    def __init__(self, steps: Sequence[Sequence[int]], progress: Progress) -> None:
        super().__init__(steps[progress.batches_done :])
        self._steps, self._progress, self._epoch = steps, progress, progress.epoch

    def __iter__(self) -> Iterator[Sequence[int]]:
        progress, size = self._progress, len(self._steps)
        at = progress.batches_done
        while progress.epoch == self._epoch and (following := progress.next_batch(at, size)) < size:
            progress.batches_done += following - at
            seen = progress.state_dict()
            yield self._steps[following]
            # A loop that only looks at the batches moves on by itself.
            at = following + 1 if progress.state_dict() == seen else progress.batches_done


class Data:
    """The config's `tokenizer`, `dataset` and `dataset_val`.

    A step's samples and their micro-batches do not depend on how the micro-batches are shared
    between ranks and accumulation, so neither does the result.

    Args:
        run: The recipe's run.
        ignore_index: The label of a position that is no target.
        pairs: Whether each sample is a chosen and a rejected response.
    """

    is_generated = False  # If so, a step's samples cannot be read again for a replay.

    def __init__(
        self, run: Run, *, ignore_index: int = CROSS_ENTROPY_IGNORE_IDX, pairs: bool = False
    ) -> None:
        self._run, self.ignore_index, self._pairs = run, ignore_index, pairs
        self.tokenizer = corrected(run.build("tokenizer"))
        self.train = self._load("dataset")
        self.validation = (
            None if is_unset(run.cfg.get("dataset_val")) else self._load("dataset_val")
        )
        name = run.cfg.get("collate_fn") or "torchtune.data.padded_collate_sft"
        if "left_pad_sequence" in name:
            raise refusal("collate_fn", name, "that one is for inference; remove the key.")
        self._pad = functools.partial(
            padded_collate_dpo if pairs else components.find("collate_fn", name),
            padding_idx=self.tokenizer.pad_id,
            ignore_idx=ignore_index,
        )

        settings, size = run.settings, len(self.train)
        whole_steps, left_over = divmod(size, run.samples_per_step)
        if not whole_steps:
            raise SettingError(
                f"dataset has {size} samples, fewer than the {run.samples_per_step} of one step "
                f"(batch_size={settings.batch_size} x gradient_accumulation_steps="
                f"{settings.gradient_accumulation_steps} x {run.world.dp_size} ranks): "
                "lower one of these."
            )
        self.steps_per_epoch = min(whole_steps, settings.max_steps_per_epoch or whole_steps)
        self.planned_steps = settings.epochs * self.steps_per_epoch
        if left_over and self.steps_per_epoch == whole_steps:
            run.say(f"Each epoch leaves out {left_over} of {size} samples, which fill no step.")

        with draws_random_numbers() as has_drawn:
            run.fingerprint.add("dataset", f"{size} samples with the digest {digest(self.train)}")
            # Another thread would race with dropout for the random state, and no run would repeat.
            self._prefetcher = Prefetcher(self.train, in_background=not has_drawn())
        self._steps: list[Sequence[int]] = []
        self.packed_rows = PackedRows(self.train)

    def _load(self, key: str) -> Any:
        section = self._run.cfg.get(key)
        if isinstance(section, ListConfig):
            dataset = ConcatDataset([components.build(key, s, self.tokenizer) for s in section])
        else:
            dataset = self._run.build(key, self.tokenizer)
        check_rows(self._run, key, dataset, self.tokenizer)
        if not len(dataset):
            raise SettingError(f"{key} has no samples: check its source, split and filter.")
        return dataset

    def steps(self, epoch: int) -> Sequence[Any]:
        """For each step of `epoch` that is still to come, the indices of its global batch."""
        self._steps, progress = self._all_steps(epoch), self._run.progress
        return _StepsToCome(self._steps, progress) if epoch == progress.epoch else self._steps

    def _all_steps(self, epoch: int) -> list[Sequence[int]]:
        order: Sequence[int] = range(len(self.train))
        if self._run.settings.shuffle:
            # With seed 0 this is the one order that stock torchtune has for all seeds.
            generator = torch.Generator().manual_seed(self._run.seed * 1_000_003 + epoch)
            order = torch.randperm(len(order), generator=generator).tolist()
        size = self._run.samples_per_step
        return chunk(order[: self.steps_per_epoch * size], size)

    def micro_batches(self, indices: Sequence[int], *, at_least_two: bool = False) -> list[Batch]:
        """This rank's share of a global batch. The next step's samples start to load meanwhile.

        Args:
            indices: The global batch, as `steps` gives it.
            at_least_two: Split it in two if it would be one micro-batch in all.
        """
        own = self._own_share(indices)
        samples = self._prefetcher.take(own)
        progress = self._run.progress
        following = progress.next_batch(progress.batches_done + 1, self.steps_per_epoch)
        for upcoming in self._steps[following : following + 1]:
            self._prefetcher.start(self._own_share(upcoming))
        size = self._run.settings.batch_size
        if at_least_two and len(indices) <= size:
            size = (len(indices) + 1) // 2
        return list(map(self.collate, chunk(samples, size), chunk(own, size)))

    def samples(self, dataset: Any, indices: Sequence[int]) -> list[Sample]:
        """Of `train` or `validation`. They share a tokenizer, so no prefetch runs meanwhile."""
        self._prefetcher.wait()
        return [dataset[index] for index in indices]

    def _own_share(self, indices: Sequence[int]) -> list[int]:
        per_rank = self._shard(indices, self._run.settings.batch_size)
        return [index for part in per_rank[self._run.world.dp_rank] for index in part]

    def _shard[T](self, items: Sequence[T], batch_size: int) -> list[list[Sequence[T]]]:
        """`items` as micro-batches, for each data-parallel rank."""
        micro_batches, ranks = chunk(items, batch_size), self._run.world.dp_size
        return [micro_batches[rank::ranks] for rank in range(ranks)]

    def once_each[T](
        self, items: Sequence[T], batch_size: int
    ) -> Iterator[tuple[Sequence[T], bool]]:
        """This rank's micro-batches of any number of `items`, each with whether it counts.

        Sharded ranks must all make the same number of passes, so some end on a dummy batch.
        """
        per_rank = self._shard(items, batch_size)
        own = per_rank[self._run.world.dp_rank]
        yield from ((micro_batch, True) for micro_batch in own)
        if len(own) < len(per_rank[0]):
            yield items[:1], False

    def collate(self, samples: Sequence[Sample], sample_ids: Sequence[int] = ()) -> Batch:
        """Tokenized samples, from a dataset or generated, as a micro-batch on the device."""
        row_ids = sample_ids
        if is_pack(samples[0]):
            collated = padded_collate_packed(samples)
            packs = map(self.packed_rows.of_pack, sample_ids, samples)
            row_ids = [row for rows in packs for row in rows]
        elif self._pairs:
            collated = dict(zip(("tokens", "labels"), self._pad(samples), strict=True))
        else:
            collated = self._pad(samples)
        device = self._run.world.device
        return Batch.from_collated(
            collated,
            self.ignore_index,
            device,
            pairs=self._pairs,
            sample_ids=sample_ids,
            row_ids=row_ids,
            is_packed=is_pack(samples[0]),
        )
