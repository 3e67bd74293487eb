"The next batch is fetched early, and is stock fastai's"

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.vision import all as fv
from torch import nn

from fastai_mpt.speed.prefetch import _is_stock
from fastai_mpt.step.forward import ForwardPass
from support import silent

BATCHES = 6
SEEN = []  # the model's batches


class Notes(nn.Module):
    "Keeps each batch that the model gets"

    def forward(self, x):
        SEEN.append(x.clone())
        return x


def pictures(device, tfms=(), wrap=fv.noop, **arguments):
    fv.set_seed(0)
    items = [(wrap(fv.TensorImage(torch.rand(3, 8, 8))), torch.tensor(index % 2)) for index in range(4 * BATCHES)]
    loaders = [fv.TfmdDL(items, bs=4, num_workers=0, shuffle=shuffle, after_batch=tfms) for shuffle in (True, False)]
    for split, loader in enumerate(loaders):
        loader.dataset = type("Items", (list,), {"split_idx": split})(items)
    model = nn.Sequential(Notes(), fv.ConvLayer(3, 4), nn.Dropout(), fv.PoolFlatten(), nn.Linear(4, 2))
    dls = fv.DataLoaders(*loaders, device=torch.device(device, 0))
    return silent(fv.Learner(dls, model.to(device), fv.CrossEntropyLossFlat(), **arguments))


def normalize():
    return fv.Normalize.from_stats(*fv.imagenet_stats, cuda=False)


def augmented(device, **arguments):
    return pictures(device, [*fv.aug_transforms(), normalize()], **arguments)


def outcome(learn):
    batches = [x.cpu().as_subclass(torch.Tensor) for x in SEEN]
    return SimpleNamespace(learn=learn, batches=batches, draws=(random.random(), np.random.rand(), torch.rand(())))


@pytest.fixture
def fitted(gpu):
    def fit(make, precision=None, train=lambda learn: learn.fit(1)):
        learn = make("cuda")
        SEEN.clear()
        train(learn.to_mpt(precision, verbose=False) if precision else learn)
        return outcome(learn)

    return fit


def assert_same_batches(ours, stock):
    assert len(ours.batches) == len(stock.batches) > 0 and ours.draws == stock.draws
    assert all(map(torch.equal, ours.batches, stock.batches))


@pytest.mark.parametrize("cbs", [list, fv.MixUp, partial(fv.GradientAccumulation, 8)])
@pytest.mark.parametrize("wrap", [fv.noop, torch.Tensor.cuda])
def test_augmented_batches_are_stock_fastais(fitted, cbs, wrap):
    ours, stock = (fitted(lambda device: augmented(device, wrap=wrap, cbs=cbs()), way) for way in ("fp32", None))
    assert_same_batches(ours, stock)


def changes_the_mean(event):
    def change(callback):
        callback.dl.after_batch.fs[-1].mean.mul_(0.9)

    return fv.Callback(**{event: change})


@pytest.mark.parametrize("event", ["before_batch", "after_loss", "after_batch"])
def test_a_callback_may_change_a_transforms_tensors(fitted, event):
    def make(device):
        return augmented(device, cbs=changes_the_mean(event))

    stock, ours = fitted(make), fitted(make, "fp32")
    assert_same_batches(ours, stock)


@pytest.mark.parametrize("where", ["function", "subclass", "draw", "encodes", "patch", "added later", "item"])
def test_the_users_code_in_a_loader_may_read_what_the_step_writes(fitted, monkeypatch, where):
    models = []

    def zero():
        return 0 * models[-1][-1].bias.detach().sum() if models else torch.zeros(())

    def shift(x: fv.TensorImage):
        return x + zero()

    class Shifted(fv.Normalize):
        def encodes(self, x: fv.TensorImage):
            return x + zero()

    def make(device):
        models.clear()
        tfms = {
            "function": [shift],
            "subclass": [Shifted()],
            "draw": [fv.Rotate(p=1, draw=lambda x: x.new_ones(len(x)) + zero())],
            "encodes": [normalize()],
            "patch": [fv.RandomErasing()],
        }
        tfms["encodes"][0].encodes = fv.Transform(shift).encodes
        learn = pictures(device, tfms.get(where, []))
        if where == "added later":
            learn.add_cb(
                fv.Callback(before_batch=lambda cb: cb.iter == 2 and cb.dl.after_batch.add(fv.Transform(shift)))
            )
        elif where == "item":
            learn.dls.train.after_item.add(fv.Transform(lambda x: x + zero().long().cpu()))
        models.append(learn.model)
        return learn

    if where == "patch":
        monkeypatch.setattr(fv.RandomErasing, "before_call", lambda self, batch, split_idx: zero(), raising=False)
    assert_same_batches(fitted(make, "fp32"), fitted(make))


def test_an_error_in_an_early_fetch_comes_at_its_batch_and_training_can_go_on(fitted):
    def make(device):
        learn = augmented(device)
        learn.dls.train.shuffle = False
        learn.dls.train.dataset[12:16] = [(fv.TensorImage(torch.rand(2, 8, 8)), torch.tensor(0))] * 4
        return learn

    def train(learn):
        with pytest.raises(RuntimeError, match="size of tensor"):
            learn.fit(1)
        assert len(SEEN) == 3
        learn.validate()

    assert_same_batches(fitted(make, "fp32", train), fitted(make, None, train))


@pytest.mark.parametrize(
    "arguments, is_early",
    [
        ({"after_batch": [normalize()]}, True),
        ({"after_batch": [lambda x: x]}, False),
        ({"after_item": [lambda x: x]}, False),
        ({"after_item": [lambda x: x], "num_workers": 1}, True),
        ({"after_batch": [lambda x: x], "num_workers": 1}, False),
    ],
)
def test_only_a_loader_without_the_users_code_in_this_process_is_asked_early(arguments, is_early):
    assert _is_stock(fv.TfmdDL([torch.ones(3)], **{"num_workers": 0} | arguments)) == is_early


class OwnMetric(fv.Metric):
    def accumulate(self, learn):
        torch.rand(())

    value = 0.0


def own_metric(pred, target):
    return torch.rand(())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("metric, is_early", [(fv.accuracy, True), (own_metric, False), (OwnMetric(), False)])
def test_predictions_fetch_early_and_get_stock_fastais_batches(fitted, monkeypatch, precision, metric, is_early):
    ahead, stock_loss = [], ForwardPass.compute_loss
    monkeypatch.setattr(
        ForwardPass, "compute_loss", lambda self: (ahead.append(self.epoch.prefetcher.has_fetched), stock_loss(self))
    )
    make = partial(augmented, metrics=metric)
    stock, ours = (fitted(make, name, lambda learn: learn.get_preds(dl=learn.dls.train)) for name in (None, precision))
    torch.testing.assert_close(ours.batches, stock.batches)
    assert ours.draws == stock.draws and ahead[-1] == is_early
