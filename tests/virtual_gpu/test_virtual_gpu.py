"That the GPU computes rightly, and fails where a real one does"

import copy

import pytest
import torch
from torch import nn

from fastai_mpt.speed.graph_capture import CannotReplay, GraphRecorder

pytestmark = pytest.mark.usefixtures("counts")

MODELS = {
    "cnn": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)), (4, 3, 8, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), (4, 5, 16)),
    "lstm": (lambda: nn.LSTM(8, 8, 2), (5, 4, 8)),
    "gru": (lambda: nn.GRU(8, 8, bidirectional=True), (5, 4, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_the_cpus(name):
    make, shape = MODELS[name]
    model, x = make(), torch.randn(shape)
    twin = copy.deepcopy(model).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for m, given in (model, x), (twin, x.cuda()):
            out = m(given)
            (out[0] if isinstance(out, tuple) else out).sin().sum().backward()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(q.grad.cpu(), p.grad, atol=1e-4, rtol=1e-3)


def test_autocast_has_cudas_rules():
    x = torch.rand(8, 8, device="cuda")
    with torch.autocast("cuda"):
        assert (x @ x).dtype == torch.half and (x @ x).softmax(0).dtype == torch.float
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(x, x)


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, device="cuda")


def test_a_graph_records_without_running_and_draws_as_eager_does():
    x = torch.zeros(4, device="cuda")
    torch.manual_seed(0)
    expected = torch.rand(4, device="cuda") + torch.rand(4, device="cuda")
    torch.manual_seed(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x += torch.rand(4, device="cuda")
    assert not x.any()
    graph.replay(), graph.replay()
    assert torch.equal(x, expected)


def test_a_graph_cannot_wait():
    x = torch.ones(4, device="cuda")
    with pytest.raises(CannotReplay, match="the model (waits|syncs)"):
        GraphRecorder(x.device).record(x.nonzero)  # which tidies up after the failed capture


def test_a_missing_wait_is_a_race():
    torch.cuda.synchronize()
    x, main, side = torch.ones(4, device="cuda"), torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        with pytest.raises(RuntimeError, match="races"):
            x + 1
        side.wait_stream(main)
        assert (x + 1).sum().item() == 8


def test_a_download_arrives_after_the_wait():
    arrived = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert arrived.isnan().all()
    torch.cuda.synchronize()
    assert arrived.sum() == 4


def test_sixteen_bits_are_faster_on_the_clock(counts):
    def seconds(dtype):
        x = torch.ones(1024, 1024, device="cuda", dtype=dtype)
        before = counts.busy
        x @ x
        return counts.busy - before

    assert seconds(torch.half) < seconds(torch.float) / 2


def test_syncs_are_counted_by_stream_and_only_if_there_was_work(counts):
    torch.cuda.synchronize()
    before = counts.syncs, counts.side_syncs
    torch.ones((), device="cuda").item()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(2).cuda().tolist()
    assert (counts.syncs - before[0], counts.side_syncs - before[1]) == (1, 2)
