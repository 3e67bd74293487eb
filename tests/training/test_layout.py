import pytest
import torch
from torch import nn

from fastai_mpt.hardware.device import Hardware
from support import At, assert_at_rest, convnet, fit_in_16_bits, flat_weights, images, rows, toy


@pytest.mark.parametrize("conv, layout", [(nn.Conv2d, torch.channels_last), (nn.Conv3d, torch.channels_last_3d)])
def test_channels_last_while_computing_and_contiguous_at_rest(device, mode, conv, layout):
    shape = (3, 4, 4) if conv is nn.Conv2d else (3, 4, 4, 4)
    learn = toy(device, lambda: nn.Sequential(conv(3, 8, 3), conv(8, 1, 2), nn.Flatten()), rows(shape=shape))
    seen = set()
    learn.model[0].register_forward_hook(
        lambda m, i, o: seen.update(t.is_contiguous(memory_format=layout) for t in (m.weight, i[0]))
    )
    fit_in_16_bits(learn.to_mpt(**mode, channels_last=True), 1, cbs=At("after_epoch", assert_at_rest, None))
    assert seen == {True}


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Linear(128, 1)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_model_that_calls_view_keeps_the_plain_layout(device, precision):
    learn = toy(device, Views, images()).to_mpt(precision)
    learn.fit(1)
    assert not learn.mpt.plan.channels_last and learn.mpt.n_skipped == 0


def test_forcing_the_layout_on_it_names_the_fix(device):
    learn = toy(device, Views, images()).to_mpt(channels_last=True)
    with pytest.raises(ValueError, match="channels_last=True.*view.*channels_last='auto'"):
        learn.fit(1)
    assert_at_rest(learn)


def test_predicting_in_inference_mode_leaves_trainable_weights(device):
    learn = toy(device, convnet, images()).to_mpt("bf16", channels_last=True)
    with torch.inference_mode():
        learn.get_preds()
    fit_in_16_bits(learn, 1)
    assert not any(p.is_inference() for p in learn.model.parameters())


def flat_gradient(learn):
    return learn.model[3].weight.grad.view(-1)


@pytest.mark.parametrize("kind", ["hook", "after_loss", "before_step", "after_batch"])
def test_code_that_was_not_rehearsed_gets_the_plain_layout(device, kind, monkeypatch):
    monkeypatch.setattr(Hardware, "channels_last_pays", lambda *args: True)
    learn, calls = toy(device, convnet, images()).to_mpt("bf16"), []
    if kind == "hook":
        learn.model[0].register_forward_hook(lambda m, i, output: calls.append(output.view(len(output), -1)))
    else:
        action = flat_gradient if kind == "before_step" else flat_weights
        learn.add_cb(At(kind, lambda learn: calls.append(action(learn)), None))
    fit_in_16_bits(learn, 1)
    assert len(calls) == (6 if kind == "hook" else 4) and len(learn.recorder.losses) == 4
    assert not learn.mpt.plan.channels_last and "fails" in learn.mpt.plan.reasons["channels_last"]


def test_giving_the_layout_up_counts_no_batch_twice_and_is_saved(device, monkeypatch):
    monkeypatch.setattr(Hardware, "channels_last_pays", lambda *args: True)
    learn, resumed = (toy(device, convnet, images()).to_mpt("bf16") for _ in range(2))
    learn.model[2].register_forward_hook(lambda m, i, output: output.view(len(output), -1).view_as(output))
    fit_in_16_bits(learn, 1).save("m")
    assert learn.model[1].num_batches_tracked == 4
    assert resumed.load("m").mpt.plan == learn.mpt.plan and not learn.mpt.plan.channels_last
