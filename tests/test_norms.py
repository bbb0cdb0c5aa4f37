import inspect
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.profiler import profile

from torchtune_gradnorm import clip_grad_norm_, get_total_norm
from torchtune_gradnorm.monitor.reduce.sums import DETAIL, NormAccumulator, local_sums

import oracle
from ranks import on_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros_like(gradient))
    parameter.grad = gradient
    return parameter


@pytest.mark.parametrize("ours", [clip_grad_norm_, get_total_norm])
def test_signatures_are_torchs(ours):
    def shape(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = shape(getattr(torch.nn.utils, ours.__name__))
    assert shape(ours)[: len(theirs)] == theirs  # Older releases lack `dtype`.


def test_dtype_is_the_results():
    norm = get_total_norm(torch.ones(2, dtype=torch.bfloat16), dtype=torch.float64)
    assert norm.item() == math.sqrt(2)


def test_clips_three_four_to_one():
    parameter = with_gradient(torch.tensor([3.0, 4.0]))
    assert clip_grad_norm_(parameter, 1.0) == 5
    assert parameter.grad.tolist() == pytest.approx([0.6, 0.8], rel=1e-7)


@pytest.mark.parametrize(
    ("gradient", "limit"),
    [([3.0, 4.0], 5.0), ([0.0, 0.0], 1.0), ([3e30, 4e30], math.inf), ([math.inf, 1.0], 1.0)],
)
def test_leaves_gradients_alone(gradient, limit, either_path):
    parameter = with_gradient(torch.tensor(gradient))
    assert float(clip_grad_norm_([parameter], limit)) == pytest.approx(math.hypot(*gradient))
    assert parameter.grad._version == 0


def test_bfloat16_norm_is_not_rounded(either_path):
    norm = get_total_norm(torch.ones(257, dtype=torch.bfloat16))
    assert (norm.dtype, float(norm)) == (torch.float32, pytest.approx(16.0312195))


@pytest.mark.parametrize("dtype", DTYPES)
def test_largest_tensor_is_exact_with_no_large_temporary(dtype, either_path):
    block = (torch.randn(1_000_003) * 0.001).to(dtype)
    tensor = block.repeat(263)
    with profile(profile_memory=True) as memory:
        norm = float(get_total_norm(tensor))
    assert norm == pytest.approx(oracle.norm(block) * math.sqrt(263), rel=1e-6)
    assert max(event.self_cpu_memory_usage for event in memory.events()) <= 8 << 20


@given(
    shapes=st.lists(st.lists(st.integers(0, 70), max_size=3), min_size=1, max_size=6),
    dtypes=st.lists(st.sampled_from([*DTYPES, torch.float64]), min_size=6, max_size=6),
    exponent=st.integers(-30, 30),
    layout=st.sampled_from(["plain", "transposed", "strided"]),
)
def test_sums_of_any_tensors(either_path, shapes, dtypes, exponent, layout):
    tensors = []
    for shape, dtype in zip(shapes, dtypes, strict=False):
        tensor = (torch.randn(shape) * (1 if dtype == torch.float16 else 10.0**exponent)).to(dtype)
        if shape and layout != "plain":
            tensor = tensor.transpose(0, -1) if layout == "transposed" else tensor[..., ::2]
        tensors.append(tensor)
    wide = [torch.cat([t.double().flatten().abs(), torch.zeros(1)]) for t in tensors]
    expected = torch.tensor([[w @ w, w.sum(), w.max()] for w in wide]).double()
    one_by_one = NormAccumulator(DETAIL)
    for tensor in tensors:
        one_by_one.read([tensor])
    for sums in local_sums(tensors, detail=True), one_by_one.table():
        torch.testing.assert_close(sums, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_bad_element_shows_in_every_sum(bad, dtype, either_path):
    tensor = torch.randn(300_000).to(dtype)
    tensor[123_456] = -bad
    assert local_sums([tensor], detail=True)[0].tolist() == pytest.approx([bad] * 3, nan_ok=True)
    with pytest.raises(RuntimeError, match="from `parameters` is non-finite, so it cannot be"):
        get_total_norm(tensor, error_if_nonfinite=True)


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf, "inf"])
def test_other_orders(order):
    tensors = [torch.randn(5, 7), torch.randn(11).bfloat16(), torch.randn(3, dtype=torch.cfloat)]
    flat = torch.cat([tensor.abs().double().flatten() for tensor in tensors])
    assert float(get_total_norm(tensors, order)) == pytest.approx(float(flat.norm(float(order))))


def test_sparse_gradient_with_repeated_rows():
    embedding = nn.Embedding(10, 2, sparse=True)
    embedding(torch.tensor([1, 1, 1, 4])).sum().backward()
    assert float(clip_grad_norm_(embedding.parameters(), 1.0)) == pytest.approx(math.sqrt(20))
    assert oracle.norm(embedding.weight.grad.to_dense()) == pytest.approx(1)


def test_gradients_in_place_of_parameters_are_an_error():
    with pytest.raises(ValueError, match=r"pass model\.parameters"):
        clip_grad_norm_([torch.tensor([3.0, 4.0])], 1.0)
    assert clip_grad_norm_(nn.Linear(2, 2).parameters(), 1.0) == 0


@pytest.mark.parametrize("clip", [clip_grad_norm_, torch.nn.utils.clip_grad_norm_])
def test_a_used_up_generator_warns_as_in_torch(clip):
    list(parameters := nn.Linear(2, 2).parameters())
    with pytest.warns(UserWarning, match="`parameters` is an empty generator"):
        assert clip(parameters, 1.0) == 0
    assert clip([], 1.0) == 0


@pytest.mark.parametrize("limit", [0, -1, math.nan])
def test_refuses_a_limit_that_is_not_positive(limit):
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_(with_gradient(torch.ones(2)), limit)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2**16 - 1, 2**16, 2**17 + 3, 5 * 2**16 + 4099])
def test_reads_each_element_once_however_threads_share_the_blocks(monkeypatch, dtype, size):
    whole_numbers, noise = torch.randint(1, 8, (size,)).to(dtype), torch.randn(size).to(dtype)
    wide, tables = whole_numbers.double(), []
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        # Two threads meet inside the middle tensor.
        tables.append(local_sums([whole_numbers, noise, noise], detail=True))
        assert tables[-1][0].tolist() == [wide.square().sum(), wide.sum(), 7]
    torch.testing.assert_close(*tables, rtol=1e-13, atol=0)


def test_keeps_torchs_thread_count():
    assert on_ranks(1, _threads_after_a_norm) == [3]


def _threads_after_a_norm():
    torch.set_num_threads(3)
    get_total_norm(torch.ones(1 << 20))
    return torch.get_num_threads()


def _norms_of_layouts():
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    low, high = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])

    def spread(values, mesh, *placements):
        return distribute_tensor(torch.tensor(values), mesh, placements, src_data_rank=None)

    layouts = {
        "empty shards": [spread([3.0, 4.0], line, Shard(0))],
        "uneven shards": [spread([3.0, 0.0, 0.0, 0.0, 4.0], line, Shard(0))],
        "replicated": [spread([3.0, 4.0], line, Replicate())],
        "hybrid": [spread([3.0, 4.0], square, Replicate(), Shard(0))],
        "sharded twice": [spread([[3.0, 0.0], [0.0, 4.0]], square, Shard(0), Shard(1))],
        "submesh": [spread([3.0, 4.0], square["columns"], Shard(0))],
        "crossed meshes": [
            spread([3.0, 0.0], square["rows"], Shard(0)),
            spread([0.0, 4.0], square["columns"], Shard(0)),
        ],
        "disjoint meshes": [spread([3.0, 0.0], low, Shard(0)), spread([0.0, 4.0], high, Shard(0))],
        "with a plain tensor": [spread([3.0, 0.0], line, Shard(0)), torch.tensor([4.0])],
        "partial": [DTensor.from_local(torch.tensor([0.75, 1.0]), line, [Partial()])],
    }
    results = {}
    for name, gradients in layouts.items():
        parameters = [with_gradient(gradient) for gradient in gradients]
        largest, before = get_total_norm(gradients, math.inf), clip_grad_norm_(parameters, 1.0)
        assert type(before) is torch.Tensor
        results[name] = [float(largest), float(before), float(get_total_norm(gradients))]
    return results


def test_every_layout_gives_the_global_norm_on_every_rank():
    for results in on_ranks(4, _norms_of_layouts):
        assert results == dict.fromkeys(results, pytest.approx([4, 5, 1]))


def _collectives_for(count):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    gradient = distribute_tensor(torch.ones(3), mesh, [Shard(0)])
    parameters = [with_gradient(gradient) for _ in range(count)]
    with profile() as calls:
        clip_grad_norm_(parameters, math.inf)
    return [event.name for event in calls.events() if event.name.startswith(("aten", "c10d"))]


def test_work_in_torch_does_not_grow_with_the_tensors():
    few, many = (on_ranks(2, _collectives_for, count)[0] for count in (10, 10_000))
    assert few == many
    assert [name for name in many if name.startswith("c10d")] == ["c10d::allreduce_"]
