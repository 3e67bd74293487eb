"What only a card does, with fakes in the place of torch.cuda, and for real where there is one"

import gc
import re
import sys
import time
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks import gpu_check
from fastai_mpt.ask.report import _system_facts
from fastai_mpt.ask.traps import Machine, traps
from fastai_mpt.callback.operations import _arithmetic
from fastai_mpt.core.hardware import describe_cpu, describe_gpu, gpu_named
from fastai_mpt.core.memory_use import Peak, within_the_card
from fastai_mpt.core.scopes import learner_device
from fastai_mpt.core.snapshot import RandomState
from fastai_mpt.ask.shapes import tensor_core_share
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

    fake_cuda(monkeypatch, CUDAGraph=Graph, graph_pool_handle=tuple, default_generators=[None])
    monkeypatch.setattr(recorder.GraphRecorder, "_aside", nullcontext)
    monkeypatch.setattr(recorder, "_undisturbed", nullcontext)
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
        memory_reserved=lambda device: 5e8,
        max_memory_reserved=lambda device: reserved,
    )
    with pytest.raises(MemoryError) if spills else nullcontext(), within_the_card(CARD):
        assert calls == ["emptied"]


def test_the_peak_counts_what_a_graph_holds(monkeypatch):
    segments = [
        {"device": 0, "segment_pool_id": (0, 0), "total_size": 900, "allocated_size": 100},
        {"device": 0, "segment_pool_id": (0, 1), "total_size": 500, "allocated_size": 20},
    ]
    fake_cuda(
        monkeypatch,
        reset_peak_memory_stats=lambda device: None,
        memory_snapshot=lambda: segments,
        memory_allocated=lambda device: 120,
        max_memory_allocated=lambda device: 150,
    )
    assert Peak(CARD).read() == 600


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


def test_gpu_check_keeps_what_a_part_printed_before_its_time_ran_out(tmp_path):
    (tmp_path / "slow.py").write_text("import time; print('first figure'); time.sleep(60)")
    start, outcome = time.perf_counter(), gpu_check.run_part("slow.py", 2, tmp_path / "out.txt")
    assert outcome == "stopped after 2 s" and time.perf_counter() - start < 30
    assert "first figure" in (tmp_path / "out.txt").read_text()
    assert sum(seconds for seconds, _ in gpu_check.PARTS.values()) < 600
