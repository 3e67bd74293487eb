import gc
import weakref

import pytest
import torch
from fastai.callback.core import FetchPredsCallback
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.losses import CrossEntropyLossFlat
from torch import nn

from support import (
    At,
    assert_at_rest,
    assert_same,
    convnet,
    fit_in_16_bits,
    flat_weights,
    images,
    mlp,
    raising,
    rows,
    toy,
    with_batchnorm,
)

EVENTS = "before_batch after_pred after_loss before_backward after_backward before_step".split()


@pytest.mark.parametrize("event", EVENTS)
def test_after_an_interrupt_the_next_fit_equals_a_clean_one(device, mode, event):
    learn, clean = (toy(device, convnet, images()).to_mpt(**mode, channels_last=True) for _ in "ab")
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=At(event, raising(KeyboardInterrupt), 0, order=20))
    assert_at_rest(learn)
    assert_same(fit_in_16_bits(learn, 1), fit_in_16_bits(clean, 1), 1e-3 if device == "cuda" else 0)


class Fails(nn.Module):
    error, activations = None, []

    def forward(self, x):
        Fails.activations.append(weakref.ref(x))
        if Fails.error:
            raise Fails.error("CUDA out of memory")
        return x


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("run", [lambda learn: learn.fit(1), lambda learn: learn.get_preds()])
def test_an_error_in_forward_keeps_no_activation_alive(device, mode, error, run, monkeypatch):
    learn, clean = (toy(device, lambda: mlp(Fails())).to_mpt(**mode) for _ in "ab")
    with monkeypatch.context() as patch, pytest.raises(error) as caught:
        patch.setattr(Fails, "error", error)
        patch.setattr(Fails, "activations", activations := [])
        run(learn)
    assert caught.tb is not None and activations and not any(reference() is not None for reference in activations)
    assert_at_rest(learn)
    assert_same(fit_in_16_bits(learn, 1), fit_in_16_bits(clean, 1))


def test_fastais_own_callbacks_are_tidied_up_too(device):
    data = rows()[0], torch.arange(32) % 2
    callbacks = [MixUp(), ActivationStats(), CSVLogger(), GradientAccumulation(32)]
    learn = toy(
        device, lambda: mlp()[:2].append(nn.Linear(16, 2)), data, data, loss_func=CrossEntropyLossFlat(), cbs=callbacks
    )
    loss_func, logger = learn.to_mpt("bf16").loss_func, learn.logger
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=At("after_loss", raising(KeyboardInterrupt), 2))
    assert (learn.loss_func, learn.logger) == (loss_func, logger) and learn.csv_logger.file.closed
    assert not learn.model[0]._forward_hooks and not learn.model[0].weight.grad.any()


def test_an_interrupted_lr_find_gives_the_weights_back(device, mode):
    learn = toy(device).to_mpt(**mode)
    before = flat_weights(learn)
    learn.add_cb(At("after_step", raising(KeyboardInterrupt), 5))
    with pytest.raises(KeyboardInterrupt):
        learn.lr_find(0.1, 1, show_plot=False)
    gc.collect()
    assert torch.equal(flat_weights(learn), before)


@pytest.mark.parametrize("event", ["after_pred", "before_step", "after_batch", "after_epoch"])
@pytest.mark.parametrize("call", ["validate", "get_preds"])
def test_validating_from_a_callback_does_not_disturb_the_fit(device, mode, event, call):
    def run(*callbacks):
        learn = toy(device, lambda: mlp(nn.BatchNorm1d(16), nn.Dropout()), bars=True).to_mpt(**mode)
        learn.fit_one_cycle(2, cbs=[SaveModelCallback(), *callbacks])
        return learn

    results = []
    learn = run(At(event, lambda learn: results.append(getattr(learn, call)()), 3 if event == "after_epoch" else 5))
    clean = run()
    assert_same(learn, clean)
    assert learn.recorder.values == clean.recorder.values
    assert len(results) == 1 and len(results[0]) == {"validate": 1, "get_preds": 2}[call]


def test_fetch_preds_callback(device, mode):
    learn = fit_in_16_bits(toy(device, with_batchnorm, cbs=FetchPredsCallback()).to_mpt(**mode), 2)
    assert_same(learn.fetch_preds.preds[0], learn.remove_cb(FetchPredsCallback).get_preds()[0])
