"The answers are true for batches, loaders and models that are not the usual ones"

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.mixup import MixUp
from fastai.data.load import DataLoader
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score
from torch import nn
from torch.utils import data

from fastai_mpt import NonFiniteError
from support import mlp, rows, toy


def classifier(**arguments):
    labelled = rows()[0], torch.arange(32) % 2
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    return toy("cpu", lambda: model, labelled, labelled, shuffle=True, loss_func=CrossEntropyLossFlat(), **arguments)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn(x.shape)


@pytest.mark.parametrize("make", [lambda: classifier(cbs=MixUp()), lambda: toy(model=lambda: mlp(Noisy()))])
def test_random_draws_are_not_taken_for_rounding(make):
    assert 0 < max(layer.error for layer in make().check_numerics("fp16").layers) < 0.01


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.filterwarnings("ignore:to_mpt")
def test_steps_that_are_skipped_are_not_timed():
    learn = toy(model=lambda: mlp(Root())).to_mpt("bf16")
    learn.fit(1)
    report = learn.mpt_report()
    assert "Nothing was measured" in report.verdict and "'1' (Root)" in report.verdict and not report.changes
    with pytest.raises(NonFiniteError, match="'1' .Root"):
        learn.bs_find(max_bs=8)


@pytest.mark.parametrize("as_batches", [False, True])
def test_a_samplers_own_generator_gives_each_run_the_same_batches_and_is_put_back(as_batches):
    learn, generator = toy(), torch.Generator().manual_seed(1)
    sampler = data.WeightedRandomSampler([1] * 32, 32, generator=generator)
    arguments = {"sampler": sampler, "batch_size": 8}
    if as_batches:
        arguments = {"batch_sampler": data.BatchSampler(sampler, 8, drop_last=False)}
    learn.dls.loaders[0], before = data.DataLoader(data.TensorDataset(*rows()), **arguments), generator.get_state()
    losses = learn.mpt_compare(1, emulated=True, steps=4).losses
    assert losses["fp16"] == pytest.approx(losses["fp32"], rel=0.01) and losses["fp16"] != losses["fp32"]
    assert torch.equal(generator.get_state(), before)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(8, 32), nn.Linear(32, 1)

    def forward(self, x):
        output = self.rnn(x)
        return self.head(output[0] if isinstance(output, tuple) else output)


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell, nn.LSTMCell])
def test_a_layer_that_rounds_inside_and_gives_fp32_is_compared(kind):
    learn = toy(model=lambda: Recurrent(kind)).to_mpt("bf16")
    assert "bf16 is safe" in learn.check_numerics().verdict
    learn.fit(1)
    assert 0 < learn.mpt.plan.error < 0.02


def test_a_model_without_products_is_not_said_to_be_off():
    learn = toy(model=lambda: nn.LayerNorm(8), loss_func=lambda output, target: F.mse_loss(output[:, :1], target))
    assert learn.check_numerics().verdict == "fp16 changes nothing: no operation of this model runs in it."


class Detector(nn.Conv2d):
    def forward(self, images):
        return super().forward(torch.stack(list(images))).mean((2, 3))


@pytest.mark.parametrize("join", [torch.stack, list])
def test_a_batch_may_hold_a_list_with_an_entry_for_each_sample(join):
    def loss(output, targets):
        return F.mse_loss(output, torch.stack([target["boxes"].mean(0) for target in targets]))

    def collate(pairs):
        return join([image for image, _ in pairs]), [target for _, target in pairs]

    learn = toy(model=lambda: Detector(3, 4, 3), loss_func=loss).to_mpt()
    samples = [(torch.randn(3, 6, 6), {"boxes": torch.randn(2, 4)}) for _ in range(32)]
    learn.dls.loaders = [DataLoader(samples, 8, create_batch=collate) for _ in range(2)]
    learn.fit(1)
    assert learn.throughput_meter.samples == 32
    assert learn.mpt_compare(1, inference=True).setups[0].latency > 0
    assert join is list or learn.bs_find(max_bs=16).largest == 16


def test_a_metric_with_a_figure_for_each_class_is_left_out_of_the_comparison():
    assert list(classifier(metrics=F1Score(average=None)).mpt_compare(1, steps=2).scores["fp32"]) == ["valid_loss"]
