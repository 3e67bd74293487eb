"The decisions of 'auto', with described hardware"

import time
from functools import partial

import pytest
import torch
from fastai.tabular.model import TabularModel
from fastai.torch_core import params
from torch import nn
from torchvision.models import resnet18

from fastai_mpt.choose import choose
from fastai_mpt.core.hardware import describe_cpu, gpu_named
from fastai_mpt.options import Options
from support import (
    NATIVE,
    Spy,
    assert_same,
    convnet,
    fit_in_16_bits,
    images,
    mlp,
    on,
    pinned,
    raising,
    rows,
    toy,
    unnoticed,
    watch_dtypes,
)

OLD = describe_cpu("an old CPU", {"avx2"})


def depthwise():
    return convnet().insert(4, nn.Conv2d(8, 8, 5, padding=2, groups=8))


@pytest.mark.parametrize(
    "hardware, precision",
    [(NATIVE, "bf16"), (OLD, "fp32"), (gpu_named("V100"), "fp16"), (gpu_named("A100"), "bf16")]
    + [(gpu_named("GTX 1080 Ti"), "fp32"), (gpu_named("GTX 1660"), "fp32")],
)
def test_the_first_type_is_the_hardwares(hardware, precision):
    learn = on(hardware, toy(), init_scale=64)
    seen = watch_dtypes(learn.model[0], unnoticed)
    assert learn.mpt.precision is None
    learn.fit(2)
    assert learn.mpt.precision == precision and seen == {learn.mpt.plan.dtype}
    assert learn.mpt.plan.source("precision") == "hardware"


def language_model():
    return nn.Sequential(nn.Embedding(1000, 512), nn.Linear(512, 1000))


@pytest.mark.parametrize("hardware", [NATIVE, gpu_named("RTX 3090")])
@pytest.mark.parametrize(
    "model, xb, precision",
    [
        (
            partial(TabularModel, [(10, 6)] * 8, 6, 2, [200, 100]),
            [torch.zeros(1024, 8).long(), torch.zeros(1024, 6)],
            "fp32",
        ),
        (
            partial(TabularModel, [(10, 6)] * 8, 6, 2, [2000, 1000]),
            [torch.zeros(1024, 8).long(), torch.zeros(1024, 6)],
            "bf16",
        ),
        (convnet, [torch.zeros(64, 3, 28, 28)], "fp32"),
        (resnet18, [torch.zeros(8, 3, 64, 64)], "bf16"),
        (language_model, [torch.zeros(64, 72).long()], "bf16"),
        (partial(nn.Embedding, 10**5, 64), [torch.zeros(4096, 2).long()], "fp32"),
    ],
)
def test_a_model_with_too_little_arithmetic_stays_in_fp32(hardware, model, xb, precision):
    plan = choose(hardware, model(), (tuple(xb), ()), Options())
    if precision == "bf16" and hardware.kind == "cuda" and model is not language_model:
        precision = "fp16"  # they have BatchNorm
    assert plan.precision == precision and ("too little" in plan.reasons["precision"]) == (precision == "fp32")


@pytest.mark.parametrize("stride, precision", [(1, "bf16"), (2, "fp32")])
def test_strides_leave_less_arithmetic(stride, precision):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, stride), nn.Conv2d(16, 16, 3, stride))
    assert choose(NATIVE, model, ((torch.zeros(64, 3, 28, 28),), ()), Options()).precision == precision


class SlowIn(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        if x.dtype == self.dtype:
            time.sleep(0.005)
        return x


def test_no_clock_changes_a_number():
    learners = []
    for slow in (torch.float32, torch.bfloat16):
        learners.append(on(NATIVE, toy("cpu", lambda slow=slow: depthwise().insert(1, SlowIn(slow)), images(400))))
        learners[-1].fit(2)
    assert_same(*learners)
    assert learners[0].mpt.plan == learners[1].mpt.plan and learners[0].mpt.precision == "bf16"


def test_the_pinned_call_gives_the_same_fit(capsys):
    learn = on(NATIVE, toy("cpu", lambda: depthwise().insert(1, Spy()), images()), master_weights=True)
    learn.fit(2)
    text, Spy.seen = capsys.readouterr().out, []
    assert text.count("to_mpt: bf16") == 1 and "to_mpt(" not in text and max(map(len, text.splitlines())) <= 100
    again = pinned(learn.mpt.plan.pin(learn.mpt.options), toy("cpu", lambda: depthwise().insert(1, Spy()), images()))
    again.fit(2)
    assert_same(again, learn)
    assert {dtype for _, dtype, _ in Spy.seen} == {torch.bfloat16}


def spied(data=None, **kwargs):
    return toy(
        model=lambda: mlp(Spy()), data=data, splitter=lambda model: [params(model[0]), params(model[3])], **kwargs
    )


@pytest.mark.parametrize("bs", [4, 8, 32, 128])
@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_healthy_model_runs_once_for_each_batch(bs, precision):
    learn = on(NATIVE, spied(rows(4 * bs), bs=bs), precision)
    Spy.samples()
    learn.fit(2, 1e-4)
    assert Spy.samples() == 2 * (4 * bs + 16) and learn.mpt.plan.error > 0
    fold = on(NATIVE, spied(rows(4 * bs), bs=bs), precision, plan=learn.mpt.plan)
    fold.fit(2, 1e-4)
    assert Spy.samples() == 2 * (4 * bs + 16)


def test_another_learners_plan_is_followed_and_checked():
    first = on(NATIVE, toy("cpu", depthwise, images()), channels_last=False)
    first.fit(1)
    fold = on(NATIVE, toy("cpu", depthwise, images()), plan=first.mpt.plan)
    seen = watch_dtypes(fold.model[0], unnoticed)
    fold.fit(1)
    assert fold.mpt.plan == first.mpt.plan and not fold.mpt.plan.channels_last and seen == {torch.bfloat16}
    other_model = on(NATIVE, toy(), plan=first.mpt.plan)
    other_model.fit(1)
    other_device = on(OLD, toy(), plan=first.mpt.plan)
    other_device.fit(1)
    assert (other_model.mpt.plan.keep_fp32, other_device.mpt.precision) == (("2",), "fp32")
    for wrong in ({"plan": first.mpt}, {"plan": first.mpt.plan, "precision": "fp16"}):
        with pytest.raises((TypeError, ValueError), match="plan"):
            toy().to_mpt(**wrong)


def test_a_few_predictions_are_stock():
    learn = spied(rows())
    learn.fit(3)
    exact, one = learn.get_preds()[0], [tuple(part[:1] for part in rows())]
    seen = watch_dtypes(on(NATIVE, learn).model[0], unnoticed)
    Spy.samples()
    learn.get_preds(dl=one)
    assert seen == {torch.float32} and Spy.samples() == 1
    seen.clear()
    assert torch.equal(learn.get_preds()[0], exact)
    assert seen == {torch.float32} and Spy.samples() == len(exact)  # too few batches to repay a check
    seen.clear()
    assert_same(learn.get_preds(dl=list(learn.dls.valid) * 32)[0], torch.cat([exact] * 32), 0.02)
    assert seen == {torch.bfloat16} and not learn.mpt.plan.workload.training
    learn.fit(1)
    assert learn.mpt.plan.workload.training


def wide():
    return convnet().insert(4, nn.Conv2d(8, 1024, 1)).insert(5, nn.Conv2d(1024, 8, 1))


@pytest.mark.parametrize(
    "model, kernels",
    [(convnet, ()), (depthwise, ("depthwise_backward",)), (wide, ("pointwise_matmul",))]
    + [(partial(nn.LSTM, 8, 512), ("lstm_matmul",)), (partial(nn.LSTM, 8, 64), ())],
)
def test_a_cpus_kernels_follow_from_the_layers(model, kernels):
    batch = (images()[:1], ())
    assert choose(NATIVE, model(), batch, Options("bf16")).kernels == kernels
    assert choose(NATIVE, model(), batch, Options("bf16", kernels=[])).kernels == ()
    assert choose(gpu_named("A100"), model(), batch, Options("bf16")).kernels == ()


class Attends(nn.Module):
    def forward(self, x):
        x = x[:, None]
        return nn.functional.scaled_dot_product_attention(x, x, x).mean((1, 2))


@pytest.mark.parametrize("keys, memory, is_used", [(8, "auto", True), (201, "auto", False), (8, "least", False)])
def test_plain_attention_is_used_over_few_keys(keys, memory, is_used):
    learn = toy(model=lambda: nn.Sequential(nn.Linear(4, 4), Attends(), nn.Linear(4, 1)), data=rows(16, (keys, 4)))
    assert ("math_attention" in fit_in_16_bits(learn.to_mpt("bf16", memory=memory), 1).mpt.plan.kernels) == is_used


def test_a_kernel_that_breaks_the_model_does_not_take_its_precision_with_it(monkeypatch):
    monkeypatch.setattr("fastai_mpt.speed.kernels.depthwise_backward", raising(RuntimeError("no such route")))
    learn = on(NATIVE, toy("cpu", depthwise, images()))
    seen = watch_dtypes(learn.model[0], unnoticed)
    learn.fit(1)
    assert seen == {torch.bfloat16} and (learn.mpt.precision, learn.mpt.plan.kernels) == ("bf16", ())
    assert "no such route" in learn.mpt.plan.reasons["depthwise_backward"]


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(16, 16)

    def forward(self, x):
        return self.rnn(x[None])[0][0]


def test_on_a_gpu_rnns_get_fp16_and_so_loss_scaling(device):
    learn = on(gpu_named("H100"), toy(device, lambda: mlp(Reads())))
    learn.fit(1)
    assert learn.mpt.precision == "fp16" and learn.mpt.loss_scale > 1


@pytest.mark.parametrize(
    "precision, groups, bs, is_last",
    [("bf16", 1, 8, True), ("fp32", 1, 8, False), ("fp32", 8, 8, True), ("fp32", 1, 32, True)],
)
def test_the_first_guess_of_the_layout_on_a_cpu(precision, groups, bs, is_last):
    def model():
        return convnet().insert(3, nn.Conv2d(8, 8, 5, padding=2, groups=groups))

    learn = toy(model=model, data=images(), bs=bs).to_mpt(precision)
    learn.fit(1)
    assert (learn.mpt.plan.channels_last, learn.mpt.plan.source("channels_last")) == (is_last, "hardware")
