import os

# Before torch loads: idle threads would spin, on the cores that other tests' ranks need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("runs")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["kernels", "torch alone"])
def either_path(request, monkeypatch):
    """The fused CPU loops, and the torch operations that serve where no kernel does."""
    if request.param == "torch alone":
        monkeypatch.setattr("torchtune_gradnorm.monitor.reduce.kernels._module_name", {}.get)
