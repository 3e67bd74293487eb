"What only a GPU does. Fakes stand for what the virtual GPU cannot be, such as a second GPU or Windows"

import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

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
from fastai_mpt.core.device import Download, free_bytes, has_room_for_graphs, upload, within_gpu_memory
from fastai_mpt.core.hardware import describe_cpu, describe_gpu, gpu_named
from fastai_mpt.core.random_state import RandomState
from support import mlp, only, replays, rows, toy, watch_dtypes

GPU = torch.device("cuda", 0)


def fake_cuda(monkeypatch, **functions):
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)


def test_each_rank_uses_the_gpu_that_its_model_is_on():
    model = SimpleNamespace(parameters=lambda: iter([SimpleNamespace(device=torch.device("cuda", 3))]))
    learn = SimpleNamespace(model=model, dls=SimpleNamespace(device=GPU))
    assert learner_device(learn) == GPU
    learn.distributed_trainer = object()
    assert learner_device(learn).index == 3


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
    with pytest.raises(MemoryError) if spills else nullcontext(), within_gpu_memory(GPU):
        assert calls == ["emptied"]


def test_the_room_on_a_gpu_ends_at_the_memory_fraction(gpu):
    torch.cuda.reset_peak_memory_stats()
    assert has_room_for_graphs(GPU)
    with only(100e6):
        held = torch.empty(80_000_000, dtype=torch.uint8, device=gpu)
        assert free_bytes(held.device) < 20e6 + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        del held
        assert not has_room_for_graphs(GPU)


def test_bs_find_keeps_within_the_memory_fraction(gpu):
    learn = toy(gpu, lambda: mlp(nn.Linear(16, 8192), nn.GELU(), nn.Linear(8192, 16)), rows(4096))
    with only(60e6):
        found = learn.to_mpt("fp32").bs_find().to_dict()
    assert found["usable_bytes"] < 100e6 and found["limited_by"] == "memory"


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


def test_copies_go_on_where_the_system_pins_no_more_memory(gpu):
    with RefusesToPin("CUDA error: out of memory") as system:
        uploaded = upload(TensorImage(torch.arange(3), note="kept"), GPU)
        assert type(uploaded) is TensorImage and uploaded.note == "kept" and uploaded.device == GPU
        assert Download(uploaded).get() == [0, 1, 2] and system.refusals == 2
    with RefusesToPin("CUDA error: unknown"), pytest.raises(RuntimeError, match="unknown"):
        upload(torch.arange(3), GPU)


def test_a_fit_goes_on_where_the_system_pins_no_more_memory(gpu):
    with RefusesToPin("CUDA error: out of memory") as system:
        stock, ours = (toy(gpu) for _ in range(2))
        stock.fit(1)
        ours.to_mpt("fp32").fit(1)
    assert system.refusals
    assert list(ours.recorder.values[0][:2]) == pytest.approx(list(stock.recorder.values[0][:2]), 1e-4)


@pytest.mark.cuda
def test_the_peak_of_a_later_epoch_is_no_lower_with_a_graph():
    peaks = []
    for kernels in ([], ["cuda_graph"]):
        learn = toy("cuda", lambda: mlp(nn.Linear(16, 4096), nn.GELU(), nn.Linear(4096, 16)), rows(16 * 512), bs=512)
        learn.to_mpt("fp16", kernels=kernels).fit(2)
        peaks.append(learn.memory_meter.peak)
    assert replays(learn).replayed > 0 and peaks[1] >= peaks[0]


def test_a_gpus_generator_is_only_set_if_it_has_drawn(monkeypatch):
    state, sets = torch.zeros(2), []
    fake_cuda(monkeypatch, get_rng_state=lambda device: state.clone(), set_rng_state=lambda *args: sets.append(1))
    random = RandomState(GPU)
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
