"Capturing, on torch's own `CUDAGraph`"

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from fastai_mpt.core.device import GRAPH_POOLS, Peak
from fastai_mpt.speed.graph_capture import CannotReplay, GraphRecorder

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def no_older_graphs():
    gc.collect()


def recorded(work):
    recorder = GraphRecorder(GPU)
    return recorder.record(work)


def test_the_graphs_of_one_stream_are_destroyed_together():
    a = torch.randn(256, 256, device=GPU)
    first, (replay, product) = recorded(lambda: a @ a)[0], recorded(lambda: a @ a)
    del first
    torch.cuda.empty_cache()
    replay()
    torch.testing.assert_close(product, a @ a)
    assert len(GRAPH_POOLS) == 2
    del replay
    assert not GRAPH_POOLS


def test_the_peak_counts_what_a_graph_holds_for_as_long_as_it_lives():
    def peak():
        torch.cuda.reset_peak_memory_stats()
        return Peak(GPU).read() or 0

    before = peak()
    replay = recorded(lambda: torch.ones(10_000_000, device=GPU).sum())[0]
    assert peak() > before + 39e6
    del replay
    assert peak() < before + 39e6


def reads_in_the_backward_pass(x):
    y = x.detach().requires_grad_() * 2
    y.register_hook(lambda gradient: gradient * gradient.sum().item())
    y.sum().backward()


@pytest.mark.parametrize(
    "work, syncs",
    [
        (lambda x: bool(x.sum() > 0), True),
        (lambda x: x.tolist(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x[torch.tensor([0, 1])], True),
        (lambda x: x.unique(), True),
        (lambda x: x + torch.tensor([1.0], device=x.device), True),
        (lambda x: x + torch.ones(3).to(x.device), True),
        (lambda x: x.copy_(torch.ones(3)), True),
        (lambda x: torch.cuda.synchronize(), True),
        (reads_in_the_backward_pass, True),
        (lambda x: torch.where(x > 0, x, -x).half(), False),
        (lambda x: x[torch.arange(2, device=x.device)], False),
        (lambda x: x.index_put_([x > 0], torch.tensor(0.0)), False),
        (lambda x: x * torch.ones(3).sum().item(), False),
    ],
)
def test_work_that_syncs_is_refused_and_leaves_the_gpu_usable(work, syncs):
    x = torch.ones(3, device=GPU)
    with pytest.raises(CannotReplay, match="syncs with the GPU") if syncs else nullcontext():
        recorded(lambda: work(x))
    torch.cuda.empty_cache()
    replay, noise = recorded(lambda: torch.rand(3, device=GPU))
    replay()
    assert not torch.equal(noise, torch.rand(3, device=GPU))


def test_another_thread_may_sync_meanwhile():
    x = torch.ones((), device=GPU)
    with ThreadPoolExecutor(1) as other:
        assert recorded(lambda: other.submit(x.item).result())[1] == 1
