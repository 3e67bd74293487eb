"What only a card does, with fakes in the place of torch.cuda, and for real where there is one"

import gc
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count, repeat
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from fastai.torch_core import TensorImage
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_mpt.ask.doctor import Machine, traps
from fastai_mpt.ask.report import _system_facts
from fastai_mpt.ask.shapes import tensor_core_share
from fastai_mpt.callback.operations import _arithmetic
from fastai_mpt.core.callbacks import learner_device
from fastai_mpt.core.device import Download, Peak, free_bytes, has_room_to_double, upload, within_the_card
from fastai_mpt.core.hardware import describe_cpu, describe_gpu, gpu_named
from fastai_mpt.core.snapshot import RandomState
from fastai_mpt.speed import graph_capture as recorder
from support import mlp, replays, rows, toy, watch_dtypes

CARD = torch.device("cuda", 0)


def fake_cuda(monkeypatch, **functions):
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)


def test_each_rank_uses_the_card_that_its_model_is_on():
    model = SimpleNamespace(parameters=lambda: iter([SimpleNamespace(device=torch.device("cuda", 3))]))
    learn = SimpleNamespace(model=model, dls=SimpleNamespace(device=CARD))
    assert learner_device(learn) == CARD
    learn.distributed_trainer = object()
    assert learner_device(learn).index == 3


@pytest.fixture
def graphs(monkeypatch):
    "Weak references to the fake graphs that a real recorder makes"
    made = []

    class Graph:
        on_end = staticmethod(lambda: None)

        def __init__(self):
            made.append(weakref.ref(self))

        def capture_begin(self, *args, **kwargs):
            self.has_pool = bool(args)

        def capture_end(self):
            return self.has_pool and self.on_end()

    fake_cuda(
        monkeypatch, CUDAGraph=Graph, graph_pool_handle=zip(repeat(0), count(1)).__next__, default_generators=[None]
    )
    monkeypatch.setattr(recorder.GraphRecorder, "_on_own_stream", nullcontext)
    return made


@pytest.mark.parametrize("torch_releases", [False, True])
def test_the_pool_of_a_failed_recording_is_released_once(graphs, monkeypatch, torch_releases):
    pool = {"recording": True, "releases": 0}

    def end(*args):
        if not pool.pop("recording", False):
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")

    def release(*args):
        pool["releases"] += 1

    def fail():
        if torch_releases:
            end(), release()
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", release, raising=False)
    torch.cuda.CUDAGraph.on_end = staticmethod(fail)
    with pytest.raises(RuntimeError, match="previous error"):
        recorder.GraphRecorder(CARD).record(list)
    assert pool == {"releases": 1}


def test_the_graphs_of_one_stream_are_destroyed_together(graphs):
    gc.collect()
    replays = [recorder.GraphRecorder(CARD).record(list)[0] for _ in range(2)]
    replays.pop()
    assert all(graph() for graph in graphs)
    replays.pop()
    assert [graph() for graph in graphs] == [None, None]


@pytest.mark.cuda
def test_a_graph_still_replays_after_its_sibling_is_dropped():
    a = torch.randn(256, 256, device=CARD)
    made = recorder.GraphRecorder(CARD)
    made.warm_up(lambda: a @ a)
    (first, _), (replay, product) = (recorder.GraphRecorder(CARD).record(lambda: a @ a) for _ in range(2))
    del first
    torch.cuda.empty_cache()
    replay()
    torch.testing.assert_close(product, a @ a)


@pytest.mark.parametrize("reserved, spills", [(7e9, False), (9e9, True)])
def test_a_batch_that_spills_into_host_memory_does_not_fit(monkeypatch, reserved, spills):
    calls = []
    fake_cuda(
        monkeypatch,
        empty_cache=lambda: calls.append("emptied"),
        reset_peak_memory_stats=lambda device: None,
        mem_get_info=lambda device: (7e9, 8e9),
        get_per_process_memory_fraction=lambda index: 1.0,
        memory_reserved=lambda device: 5e8,
        max_memory_reserved=lambda device: reserved,
    )
    with pytest.raises(MemoryError) if spills else nullcontext(), within_the_card(CARD):
        assert calls == ["emptied"]


def test_the_peak_counts_what_a_graph_holds_for_as_long_as_it_lives(graphs, monkeypatch):
    segments = [
        {"device": 0, "segment_pool_id": (0, 0), "total_size": 900, "allocated_size": 100},
        {"device": 0, "segment_pool_id": (0, 1), "total_size": 500, "allocated_size": 20},
        {"device": 0, "segment_pool_id": (0, 9), "total_size": 700, "allocated_size": 0},  # of an earlier fit
    ]
    fake_cuda(
        monkeypatch,
        reset_peak_memory_stats=lambda device: None,
        memory_snapshot=lambda: segments,
        memory_allocated=lambda device: 120,
        max_memory_allocated=lambda device: 150,
    )
    gc.collect()
    assert Peak(CARD).read() == 150
    replay = recorder.GraphRecorder(CARD).record(list)[0]
    assert Peak(CARD).read() == 600
    del replay
    assert Peak(CARD).read() == 150


@pytest.mark.parametrize("fraction, has_room", [(1.0, True), (0.25, False)])
def test_a_graph_needs_room_within_the_memory_fraction(graphs, monkeypatch, fraction, has_room):
    reserved = [1e9]
    fake_cuda(
        monkeypatch,
        empty_cache=lambda: reserved.append(1e9),
        memory_reserved=lambda device: reserved[-1],
        mem_get_info=lambda device: (7e9, 8e9),
        get_per_process_memory_fraction=lambda index: fraction,
    )
    with nullcontext() if has_room else pytest.raises(recorder.CannotReplay, match="free on the card"):
        recorder.GraphRecorder(CARD).warm_up(lambda: reserved.append(2e9))


def test_the_room_on_a_card_ends_at_the_memory_fraction(stand_in):
    gc.collect()
    with stand_in.Card(total := 10 * (stand_in.Memory.allocated + 1e6)) as card:
        held = torch.zeros(150_000, device=card.device)
        assert has_room_to_double(held.device) and free_bytes(held.device) > 9e6
        torch.card.set_per_process_memory_fraction(0.1)
        assert free_bytes(held.device) == pytest.approx(total / 10 - stand_in.Memory.allocated, abs=1)
        assert not has_room_to_double(held.device)


def test_bs_find_keeps_within_the_memory_fraction(stand_in):
    gc.collect()
    with stand_in.Card(10 * (stand_in.Memory.allocated + 1e6)):
        torch.card.set_per_process_memory_fraction(0.1)
        learn = toy("card", lambda: mlp(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16)), rows(1024))
        found = learn.to_mpt("fp32").bs_find().to_dict()
    assert found["usable_bytes"] < 1e6 and found["limited_by"] == "memory"


class RefusesToPin(TorchDispatchMode):
    def __init__(self, message):
        super().__init__()
        self.message, self.refusals = message, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("pin_memory") or (kwargs.get("non_blocking") and not args[0].is_cpu):
            self.refusals += 1
            raise RuntimeError(self.message)
        return op(*args, **kwargs)


def test_copies_go_on_where_the_system_pins_no_more_memory(stand_in):
    with stand_in.Card() as card, RefusesToPin("CUDA error: out of memory") as system:
        uploaded = upload(TensorImage(torch.arange(3), note="kept"), card.device)
        assert type(uploaded) is TensorImage and uploaded.note == "kept" and uploaded.device == card.device
        assert Download(uploaded).get() == [0, 1, 2] and system.refusals == 2
    with stand_in.Card() as card, RefusesToPin("CUDA error: unknown"), pytest.raises(RuntimeError, match="unknown"):
        upload(torch.arange(3), card.device)


def test_a_fit_goes_on_where_the_system_pins_no_more_memory(stand_in):
    with stand_in.Card(), RefusesToPin("CUDA error: out of memory") as system:
        stock, ours = (toy("card") for _ in range(2))
        stock.fit(1)
        ours.to_mpt("fp32").fit(1)
    assert system.refusals and list(ours.recorder.values[0][:2]) == pytest.approx(
        list(stock.recorder.values[0][:2]), 1e-4
    )


def reads_in_the_backward_pass(x):
    y = x.requires_grad_() * 2
    y.register_hook(lambda gradient: gradient * gradient.sum().item())
    y.sum().backward()


@pytest.mark.parametrize(
    "work, waits",
    [
        (lambda x: bool(x.sum() > 0), True),
        (lambda x: x.tolist(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x[torch.tensor([0, 1])], True),
        (lambda x: x.unique(), True),
        (lambda x: x + torch.tensor([1.0], device=x.device), True),
        (lambda x: x + torch.ones(3).to(x.device), True),
        (lambda x: x.copy_(torch.ones(3)), True),
        (reads_in_the_backward_pass, True),
        (lambda x: torch.where(x > 0, x, -x).half(), False),
        (lambda x: x[torch.arange(2, device=x.device)], False),
        (lambda x: x.index_put_([x > 0], torch.tensor(0.0)), False),
        (lambda x: x * torch.ones(3).sum().item(), False),
    ],
)
def test_work_that_waits_for_the_card_is_not_recorded(stand_in, work, waits):
    with stand_in.Card() as card:
        x = torch.ones(3, device=card.device)
        with pytest.raises(recorder.CannotReplay, match="waits for the card") if waits else nullcontext():
            with recorder.refusing_waits(x.device):
                work(x)


def test_only_this_threads_waits_count_against_a_recording(graphs, monkeypatch):
    monkeypatch.setattr(recorder, "reservable_bytes", lambda device: 1)
    fake_cuda(monkeypatch, memory_reserved=lambda device: 0, set_sync_debug_mode=None)
    made, x = recorder.GraphRecorder(CARD), torch.ones(())
    made.device = x.device
    with ThreadPoolExecutor(1) as other:
        made.warm_up(lambda: other.submit(x.item).result())
        assert made.record(lambda: other.submit(x.item).result())[1] == 1
    with pytest.raises(recorder.CannotReplay, match="waits for the card"):
        made.warm_up(x.item)


def test_a_wait_that_only_cuda_notices_gives_the_same_reason(graphs):
    def fail(message):
        raise RuntimeError(f"CUDA error: {message}")

    torch.cuda.CUDAGraph.on_end = staticmethod(lambda: fail("operation failed due to a previous error during capture"))
    with pytest.raises(recorder.CannotReplay, match="waits for the card"):
        with patch("torch._C._cuda_endAllocateToPool", create=True), patch("torch._C._cuda_releasePool", create=True):
            recorder.GraphRecorder(CARD).record(lambda: fail("operation not permitted when stream is capturing"))


@pytest.mark.cuda
def test_the_peak_of_a_later_epoch_is_no_lower_with_a_graph():
    peaks = []
    for kernels in ([], ["cuda_graph"]):
        learn = toy("cuda", lambda: mlp(nn.Linear(16, 4096), nn.GELU(), nn.Linear(4096, 16)), rows(16 * 512), bs=512)
        learn.to_mpt("fp16", kernels=kernels).fit(2)
        peaks.append(learn.memory_meter.peak)
    assert replays(learn).replayed > 0 and peaks[1] >= peaks[0]


def test_a_cards_generator_is_only_set_if_it_has_drawn(monkeypatch):
    state, sets = torch.zeros(2), []
    fake_cuda(monkeypatch, get_rng_state=lambda device: state.clone(), set_rng_state=lambda *args: sets.append(1))
    random = RandomState(CARD)
    random.restore()
    state += 1
    random.restore()
    assert sets == [1]


@pytest.mark.parametrize("arguments", [{}, {"loader": False, "precision": "bf16", "master_weights": True}])
def test_a_steady_step_rewinds_no_random_state(device, monkeypatch, arguments):
    learn, rewinds = toy(device, lambda: mlp(nn.Dropout())).to_mpt(**arguments), []
    learn.fit(1)
    monkeypatch.setattr(RandomState, "restore", lambda self: rewinds.append(1))
    learn.fit(1, 1e-5)
    assert len(learn.mpt.history) == 8 and not rewinds


def test_accelerates_own_mixed_precision_is_named():
    learn = toy().to_mpt("fp32")
    learn.distributed_trainer = SimpleNamespace(accelerator=SimpleNamespace(mixed_precision="bf16"))
    seen = watch_dtypes(learn.model[0])
    with pytest.raises(ValueError, match="Accelerate's mixed_precision.*ACCELERATE_MIXED_PRECISION=no"):
        learn.fit(1)
    del learn.distributed_trainer
    learn.model._original_forward = learn.model.forward  # as `Accelerator.prepare` leaves a model
    with pytest.raises(ValueError, match="Accelerate's mixed_precision"):
        learn.validate()
    assert not seen


def test_the_linear_layers_of_mps_count_as_arithmetic():
    x, weight = torch.ones(4, 5, 8), torch.ones(16, 8)
    assert _arithmetic("linear", (x, weight), None)[:2] == ("matmul", 2 * 20 * 8 * 16)
    assert _arithmetic("linear_backward", (x, torch.ones(4, 5, 16), weight, [True] * 3), None)[1] == 4 * 20 * 8 * 16


def test_attention_for_maxwell_is_not_on_tensor_cores():
    assert tensor_core_share([("fmha_cutlassF_f32_aligned_64x64_rf_sm50", 3), ("fmha_cutlassF_f16_sm70", 1)]) == 0.25


@pytest.mark.parametrize(
    "hardware, machine, build",
    [
        (describe_gpu("RTX 5090", (12, 0), ["sm_75", "sm_90"]), Machine("12.6", "580.1"), "cu130"),
        (describe_gpu("RTX 5090", (12, 0), ["sm_75", "sm_90"]), Machine("12.6", "572.1"), "cu128"),
        (describe_gpu("GTX 1080", (6, 1), ["sm_75"]), Machine("13.0", "580.1"), "cu126"),
        (describe_cpu("a CPU", ()), Machine(None, "581.1", capability=(8, 9)), "cu130"),
        (describe_cpu("a CPU", ()), Machine(None, "552.1", capability=(8, 9)), "cu126"),
    ],
)
def test_each_install_command_replaces_torch_and_works_in_any_shell(hardware, machine, build):
    command = next(traps(hardware, machine)).fix
    assert re.fullmatch(
        rf'pip install --force-reinstall (torch|"torch<2.15") torchvision --index-url \S+/{build}', command
    )


@pytest.mark.parametrize(
    "system, in_notebook, workers",
    [("linux", True, True), ("darwin", False, False), ("win32", True, False), ("win32", False, True)],
)
def test_advice_fits_the_system(monkeypatch, system, in_notebook, workers):
    loader = toy().dls.train
    with monkeypatch.context() as patch:
        patch.setattr("fastcore.imports.IN_NOTEBOOK", in_notebook)
        patch.setattr("fastai_mpt.ask.report.find_spec", lambda name: system == "linux" or None)
        patch.setattr(sys, "platform", system)
        facts = _system_facts(loader, gpu_named("RTX 3090"))
    assert (facts["most_workers"] > 0, facts["can_compile"]) == (workers, system == "linux")
