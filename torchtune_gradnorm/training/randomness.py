"""The global random state of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from torchtune_gradnorm.monitor.reduce.devices import CPU
from torchtune_gradnorm.monitor.snapshots import RandomState


def seed_all(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    before = RandomState(device)
    yield
    before.restore()


@contextlib.contextmanager
def draws_random_numbers() -> Iterator[Callable[[], bool]]:
    """Run code on a fixed state of the host's generators. The result tells if it drew from one."""

    def reset() -> None:
        for set_seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            set_seed(0)

    def draw() -> tuple[float, ...]:
        return torch.rand((), device=CPU).item(), np.random.random(), random.random()

    with random_state_kept(CPU):
        reset()
        first_draws = draw()
        reset()
        yield lambda: draw() != first_draws
