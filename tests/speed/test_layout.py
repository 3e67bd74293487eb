import pytest
import torch
from fastai.layers import Lambda
from torch import nn

from fastai_mpt import choose
from fastai_mpt.core.hardware import Hardware
from support import At, Spy, assert_at_rest, assert_same, convnet, fit_in_16_bits, flat_weights, images, on, rows, toy


@pytest.fixture(autouse=True)
def guessed_in_fp32_too(monkeypatch):
    "So that results under the layout can be compared closely with those of stock fastai"
    rule = choose._channels_last
    monkeypatch.setattr(choose, "_channels_last", lambda *call: (True, "") if "pays" in rule(*call)[1] else rule(*call))


@pytest.mark.parametrize("conv, shape", [(nn.Conv2d, (3, 4, 4)), (nn.Conv2d, (1, 4, 4)), (nn.Conv3d, (3, 4, 4, 4))])
def test_activations_are_channels_last_and_weights_keep_their_memory(device, mode, conv, shape):
    learn = toy(
        device, lambda: nn.Sequential(conv(shape[0], 8, 3), Spy(), conv(8, 1, 2), nn.Flatten()), rows(shape=shape)
    )
    held, places = learn.model.state_dict(), set()

    def look(learn):
        places.add(tuple((p.data_ptr(), p.stride(), p.grad.is_contiguous()) for p in learn.model.parameters()))

    Spy.samples()
    learn.to_mpt(**mode, channels_last=True).fit(
        1, cbs=[At("before_step", look, None), At("after_epoch", assert_at_rest, None)]
    )
    dtype = learn.mpt.plan.dtype  # without oneDNN, a 3-d convolution returns the plain layout
    assert {seen[1:] for seen in Spy.seen if seen[0] == 8} <= {(dtype, False), (dtype, conv is nn.Conv3d)} and Spy.seen
    assert places == {tuple((p.data_ptr(), p.stride(), True) for p in held.values())}


class Looks(nn.Module):
    "Code that can tell the layout"

    def __init__(self, how):
        super().__init__()
        self.conv, self.head, self.how = nn.Conv2d(3, 8, 3), nn.Linear(128, 1), how

    def forward(self, x):
        x = self.conv(x)
        if self.how == "keeps":
            self.features = [x.detach()]
        elif self.how == "strides":
            x = x.as_strided(x.shape, (128, 16, 4, 1))
        elif self.how == "writes":
            x.flatten(1)[:, :64] = 0
        elif self.how == "draws":
            x = nn.functional.dropout(x, 0.5, self.training)
        return self.head(x.view(len(x), -1) if self.how == "views" else x.flatten(1))


@pytest.mark.parametrize("how", ["views", "keeps", "strides", "writes", "draws"])
def test_a_model_that_can_tell_keeps_the_plain_layout(how):
    stock = toy("cpu", lambda: Looks(how), images())
    stock.fit(1)
    learn = toy("cpu", lambda: Looks(how), images()).to_mpt("fp32", fused=False)
    learn.fit(1)
    assert_same(learn, stock, 1e-5)  # the first batch has added up in another order
    assert not learn.mpt.plan.channels_last and learn.mpt.plan.source("channels_last") == "forced"
    assert fit_in_16_bits(
        toy("cpu", lambda: Looks(how), images()).to_mpt("bf16"), 1, layer="conv"
    ).mpt.plan.keep_fp32 == ("head",)


def test_dropout_draws_the_masks_of_stock_fastai():
    def run(convert):
        learn = convert(toy("cpu", lambda: convnet().insert(3, nn.Dropout(0.5)), images()))
        learn.fit(1)
        return learn

    ours = run(lambda learn: learn.to_mpt("fp32"))
    assert_same(flat_weights(ours), flat_weights(run(lambda learn: learn)), 1e-4)
    assert ours.mpt.plan.channels_last


def test_forcing_the_layout_on_it_names_the_fix(device):
    learn = toy(device, lambda: Looks("views"), images()).to_mpt(channels_last=True)
    with pytest.raises(ValueError, match="channels_last=True.*view.*channels_last='auto'"):
        learn.fit(1)
    assert_at_rest(learn)


def test_predicting_in_inference_mode_leaves_trainable_weights(device):
    learn = toy(device, convnet, images()).to_mpt("bf16", channels_last=True)
    with torch.inference_mode():
        learn.get_preds()
    fit_in_16_bits(learn, 1)
    assert not any(p.is_inference() for p in learn.model.parameters())


@pytest.mark.parametrize("kind", ["forward", "backward", "weight", "after_loss", "before_step", "after_batch"])
def test_hooks_and_callbacks_may_call_view_and_run_once(kind):
    learn, calls = toy("cpu", lambda: convnet().insert(1, Spy()), images()).to_mpt("bf16"), []
    conv = learn.model[4]

    def look(*tensors):
        calls.append([tensor.view(-1) for tensor in tensors])

    hooks = {
        "forward": lambda _: conv.register_forward_hook(lambda m, inputs, output: look(*inputs, output)),
        "backward": lambda _: conv.register_full_backward_hook(lambda m, inputs, outputs: look(*inputs, *outputs)),
        "weight": lambda _: conv.weight.register_hook(look),
    }
    action = (lambda _: look(conv.weight.grad)) if kind == "before_step" else (lambda _: look(conv.weight, learn.pred))
    Spy.samples()
    learn.fit(1, cbs=At("before_batch", hooks[kind], 2) if kind in hooks else At(kind, action, None))
    assert len(calls) == {"forward": 4, "backward": 2, "weight": 2}.get(kind, 4)
    assert learn.model[2].num_batches_tracked == 4 and learn.mpt.plan.channels_last
    batches = [seen[1:] for seen in Spy.seen if seen[0] == 8][:4]
    assert batches == [(torch.bfloat16, False)] * 2 + [(torch.bfloat16, kind in hooks)] * 2


def test_the_plan_has_no_layout_while_a_hook_watches_and_checks_it_afterwards():
    learn = toy("cpu", lambda: Looks("views"), images()).to_mpt("bf16")
    with learn.model.conv.register_forward_hook(lambda *call: None):
        learn.fit(1)
    assert "a hook watches" in learn.mpt.plan.reasons["channels_last"] and not learn.mpt.plan.channels_last
    learn.fit(1)
    assert learn.mpt.plan.source("channels_last") == "forced"


def test_a_hook_may_change_its_output_in_place_and_watch_its_gradient():
    def run(convert):
        learn, gradients = convert(toy("cpu", convnet, images(8))), []

        def hook(layer, inputs, output):
            output.view(len(output), -1)[:, :40] = 0
            if output.requires_grad:
                output.register_hook(lambda gradient: gradients.append(gradient.view(-1)))

        learn.model[0].register_forward_hook(hook)
        learn.fit(1)
        return gradients

    assert_same(run(lambda learn: learn.to_mpt("fp32")), run(lambda learn: learn), 1e-5)


@pytest.mark.parametrize("index", [0, 1])
def test_a_hook_holds_the_very_tensors_that_the_model_goes_on_with(index):
    def run(convert):
        def model():
            return nn.Sequential(
                nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 1)
            )

        learn, held, results = convert(toy("cpu", model, images(8))), [], []
        learn.model[index].register_forward_hook(lambda layer, inputs, output: held.append(output))
        learn.model[2].register_forward_hook(lambda layer, inputs, output: held.extend(inputs))
        learn.fit(
            1,
            cbs=At(
                "after_loss",
                lambda learn: results.extend(torch.autograd.grad(learn.loss_grad, held, retain_graph=True)),
                0,
            ),
        )
        return results, [tensor.detach() for tensor in held]

    assert_same(run(lambda learn: learn.to_mpt("fp32")), run(lambda learn: learn), 1e-4)


def test_a_layer_that_is_swapped_in_during_an_epoch_is_checked():
    def run(convert):
        learn = convert(toy("cpu", lambda: convnet().insert(3, nn.Identity()), images()))
        learn.fit(1, cbs=At("before_batch", lambda learn: learn.model.__setitem__(3, Lambda(nn.functional.dropout)), 2))
        return flat_weights(learn)

    assert_same(run(lambda learn: learn.to_mpt("fp32")), run(lambda learn: learn), 1e-4)


def test_an_apple_gpu_is_never_given_the_layout():
    learn = on(Hardware("mps", "an Apple GPU", ("fp16",)), toy("cpu", convnet, images()), init_scale=64)
    learn.fit(1)
    assert (learn.mpt.precision, learn.mpt.plan.channels_last) == ("fp16", False)
