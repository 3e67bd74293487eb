"Ordinary programs that could tell the step from fastai's on a GPU, and must not"

import gc
import warnings
from functools import partial

import pytest
import torch
from fastai.vision import all as fv
from torch import nn

from fastai_mpt import choose
from support import PATCHES, At, convnet, images, mlp, overflowing, rows, silent, toy, with_batchnorm

MB = 10**6


@pytest.mark.parametrize("event", ["after_loss", "after_step", "after_batch"])
def test_a_non_blocking_download_has_arrived_by_the_next_batch(gpu, event):
    def downloads(convert):
        pending, values = [], []
        cbs = [
            At(event, lambda learn: pending.append(learn.pred.detach().sum().to("cpu", non_blocking=True)), None),
            At("before_batch", lambda learn: values.extend(float(value) for value in pending[-1:]), None),
        ]
        convert(toy(gpu, cbs=cbs)).fit(1)
        return values

    assert downloads(lambda learn: learn.to_mpt("fp32")) == pytest.approx(downloads(lambda learn: learn), abs=1e-3)


@pytest.mark.parametrize("step", ["after_item", "before_batch", "after_batch"])
def test_the_users_code_in_a_loader_runs_after_the_step_has_ended(gpu, step):
    learn, steps_seen = toy(gpu).to_mpt("fp16"), []
    setattr(learn.dls.train, step, lambda value: steps_seen.append(len(learn.mpt.history)) or value)
    learn.fit(1)
    assert sorted(set(steps_seen)) == [0, 1, 2, 3]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_loss_stays_on_the_gpu_and_the_recorder_gets_a_copy(gpu, precision):
    learn, losses = toy(gpu).to_mpt(precision), []
    learn.fit(1, cbs=fv.Callback(after_batch=lambda cb: losses.append(cb.learn.loss.detach())))
    assert torch.stack(losses).is_cuda and all(loss.is_cpu for loss in learn.recorder.losses)


@pytest.mark.parametrize("afterwards", [fv.Learner.validate, fv.Learner.get_preds])
def test_torchs_peak_is_the_whole_fits(gpu, afterwards):
    learn, peaks = toy(gpu).to_mpt("fp16"), []
    torch.empty(90 * MB, dtype=torch.uint8, device=gpu)
    gc.collect()  # or what earlier tests have left may be freed during the fit
    start = torch.cuda.memory_allocated()
    spike = At("after_batch", lambda learn: torch.empty(40 * MB, dtype=torch.uint8, device=gpu))
    learn.fit(2, cbs=[spike, At("after_epoch", lambda learn: peaks.append(learn.memory_meter.peak), None, order=99)])
    afterwards(learn)
    assert all(40 * MB < peak - start < 85 * MB for peak in (*peaks, torch.cuda.max_memory_allocated()))


def with_nan():
    x, y = rows()
    x[10, 0] = torch.nan
    return {"data": (x, y)}


def failing_once_in_16_bits():
    return {
        "model": lambda: mlp(
            fv.Lambda(lambda x: x @ torch.eye(16, device=x.device) if x.dtype == torch.float32 else x.nope)
        )
    }


@pytest.mark.parametrize("arguments", [dict, with_nan, failing_once_in_16_bits, lambda: {"model": overflowing}])
def test_no_cuda_event_is_left_for_a_forked_worker_to_collect(gpu, arguments):
    def events():
        return sum(isinstance(each, torch.Event) for each in gc.get_objects())

    learn, left = toy(gpu, **arguments()).to_mpt("fp16"), []
    learn.add_cb(fv.Callback(before_validate=lambda cb: left.append(events())))
    gc.collect()
    before = events()
    gc.disable()
    try:
        with warnings.catch_warnings(record=True):
            learn.fit(1)
        assert [*left, events()] == [before] * 2
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["weight", "module", "activation"])
def test_a_gradient_hook_runs_once_when_the_scale_overflows(device, kind):
    learn, calls = toy(device).to_mpt("fp16", init_scale=2.0**12, growth_interval=1, growth_factor=2.0**8), []
    layer = learn.model[2]
    if kind == "weight":
        layer.bias.register_hook(lambda gradient: calls.append(1))
    elif kind == "module":
        layer.register_full_backward_hook(lambda *call: calls.append(1))
    else:
        learn.add_cb(At("after_pred", lambda learn: learn.pred.register_hook(lambda gradient: calls.append(1)), None))
    learn.fit(1)
    assert len(calls) == 4 and learn.mpt.n_skipped == 0 and max(learn.mpt.scales) < 2.0**24


@pytest.mark.parametrize("event", ["after_pred", "after_loss", "before_backward"])
def test_a_callback_sees_a_loss_that_is_nan_in_fp32_once(device, event):
    x, y = rows()
    y[12] = -2
    seen = []
    learn = toy(device, data=(x, y), loss_func=lambda pred, y: (pred * (y + 1.5).sqrt()).mean()).to_mpt("fp16")
    with pytest.warns(UserWarning, match="1 of 4 batches"):
        learn.fit(1, cbs=At(event, lambda learn: seen.append(learn.iter), None))
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("bigger", [{"model": lambda: mlp(nn.Linear(16, 512), nn.Linear(512, 16))}, {"bs": 1024}])
def test_a_plan_from_less_work_does_not_keep_more_work_in_fp32(gpu, bigger):
    PATCHES.setattr(choose, "FEWEST_MULTIPLICATIONS", 10**4)
    small = toy(gpu).to_mpt()
    small.fit(1)
    large = toy(gpu, data=rows(1024 if "bs" in bigger else 32), **bigger).to_mpt(plan=small.mpt.plan)
    large.fit(1)
    assert (small.mpt.precision, large.mpt.precision != "fp32") == ("fp32", True)


@pytest.mark.parametrize(
    "model, data, precision", [(with_batchnorm, rows, "fp16"), (convnet, images, "fp16"), (mlp, rows, "bf16")]
)
def test_on_ampere_batchnorm_gets_fp16_and_other_models_bf16(gpu, model, data, precision):
    PATCHES.setattr(choose, "FEWEST_MULTIPLICATIONS", 0.1)
    learn = toy(gpu, model, data()).to_mpt()
    learn.fit(1)
    assert learn.mpt.precision == (precision if torch.cuda.get_device_capability() >= (8, 0) else "fp16")


def presized(bs, batches):
    "Batch transforms that take far more memory than the step"
    items = [(fv.TensorImage(torch.zeros(3, 192, 192, dtype=torch.uint8)), 0)] * (bs * batches)
    transforms = [fv.IntToFloatTensor(), fv.RandomResizedCropGPU(8, min_scale=1, ratio=(1, 1))]
    loaders = [fv.TfmdDL(part, bs=bs, after_batch=transforms, num_workers=0) for part in (items, items[:bs])]
    model = nn.Sequential(fv.ConvLayer(3, 8), fv.PoolFlatten(), nn.Linear(8, 2)).cuda()
    return silent(fv.Learner(fv.DataLoaders(*loaders, device="cuda"), model, fv.CrossEntropyLossFlat()))


def test_bs_find_counts_the_batch_transforms(gpu):
    assert 8 <= presized(8, 64).to_mpt("fp16").bs_find("30MB").largest <= 48  # a sample takes 0.55 MB as it is made


def test_a_ceiling_that_the_batch_transforms_pass_gets_a_warning(gpu):
    with pytest.warns(UserWarning, match="memory=10.0 MB cannot be met.*batch transforms take"):
        presized(64, 2).to_mpt("fp16", memory="10MB").fit(1)


def test_a_fetch_that_runs_out_of_memory_gets_the_graphs_room(gpu, monkeypatch):
    learn = presized(8, 20).to_mpt("fp16", kernels=["cuda_graph"])
    graph, to_float = learn.mpt.speedups.graph, torch.Tensor.float

    def short_beside_a_graph(tensor, *args):
        if graph.recorder and tensor.dtype == torch.uint8:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return to_float(tensor, *args)

    class Short(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return short_beside_a_graph(*args) if func is to_float else func(*args, **(kwargs or {}))

    monkeypatch.setattr("fastai_mpt.speed.prefetch.free_bytes", lambda device: 0)
    with Short():
        learn.fit(1)
    assert len(learn.mpt.history) == 20 and "ran out of memory" in graph.last.obstacle


@pytest.mark.ampere
def test_the_newer_switch_for_tf32_is_read(gpu, request):
    if not hasattr(torch.backends, "fp32_precision") or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs torch 2.9 and TF32")
    learn = toy(gpu)
    assert learn.check_shapes(precision="fp32").arithmetic_share == 0
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert learn.check_shapes(precision="fp32").arithmetic_share == 1
