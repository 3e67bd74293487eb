"The five public callbacks, alone and together"

import itertools

import pytest
import torch
from fastai.callback.fp16 import MixedPrecision
from fastai.optimizer import SGD

from fastai_mpt import LossScaling, MasterWeights, MemoryMeter, TensorCoreCheck, ThroughputMeter
from support import At, assert_at_rest, assert_same, flat_weights, toy

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
MAKERS = [lambda: LossScaling(init_scale=64), MasterWeights, TensorCoreCheck, ThroughputMeter, MemoryMeter]


def observed(learn, *cbs):
    "Fit; the types of the first layer's output and weight, and the gradients that really arrive at the loss"
    types, scales = set(), set()

    def note(gradients):
        scales.add(float(gradients[0]))

    spy = At("after_loss", lambda learn: learn.loss_grad.grad_fn.register_prehook(note), None, -9)
    with learn.model[0].register_forward_hook(lambda layer, _, y: types.add((y.dtype, layer.weight.dtype))):
        learn.fit(1, cbs=[spy, *cbs])
    return types, scales


@pytest.mark.parametrize("start", ["to_fp32", "to_fp16", "to_bf16"])
@pytest.mark.parametrize("chosen", [c for n in (1, 2, 5) for c in itertools.combinations(range(5), n) if c[0] < 2])
def test_any_combination_on_any_learner(device, start, chosen):
    stock = toy(device, opt_func=SGD)
    stock.fit(1)
    learn = toy(device, opt_func=SGD)
    getattr(learn, start)(**({"init_scale": 32} if start == "to_fp16" else {}))
    before, dtype = list(learn.cbs), torch.bfloat16 if start == "to_bf16" else torch.float16
    types, scales = observed(learn, *(MAKERS[index]() for index in chosen))
    assert types == {(dtype, dtype if 1 in chosen else torch.float32)}
    assert max(scales) == (64 if 0 in chosen else {"to_fp32": 2**16, "to_fp16": 32, "to_bf16": 1}[start])
    assert_same(flat_weights(learn), flat_weights(stock), 1e-3 if len(scales) == 1 else 0.02)
    assert set(learn.cbs) == set(before) and not hasattr(learn, "mpt")
    assert_at_rest(learn)


def test_a_later_to_bf16_is_taken_over_and_to_fp32_undoes_all():
    learn = toy(cbs=[LossScaling(loss_scale=8), MasterWeights()]).to_bf16()
    assert observed(learn) == ({(torch.bfloat16, torch.bfloat16)}, {8})
    assert sum(isinstance(cb, MixedPrecision) for cb in learn.cbs) == 1
    assert observed(learn.to_fp32()) == ({(torch.float32, torch.float32)}, {1})


@pytest.mark.parametrize("convert", [lambda learn: learn, lambda learn: learn.to_mpt("fp16")])
def test_of_two_scalings_the_last_scales_once(convert):
    first, last = LossScaling(loss_scale=4), LossScaling(loss_scale=8)
    learn = convert(toy(cbs=first)).add_cb(last)
    assert observed(learn)[1] == {8} and learn.loss_scaling is last and learn.scaler.get_scale() == 8
    assert observed(learn.remove_cb(last))[1] == {4} and learn.loss_scaling is first


def test_the_plan_knows_of_master_weights_added_by_hand():
    learn = toy().to_mpt("bf16")
    learn.fit(1)
    assert observed(learn.add_cb(masters := MasterWeights()))[0] == {(torch.bfloat16, torch.bfloat16)}
    assert learn.mpt.plan.master_weights and "master_weights=True" in learn.mpt.plan.pin(learn.mpt.options)
    assert observed(learn.remove_cb(masters))[0] == {(torch.bfloat16, torch.float32)}
    assert not learn.mpt.plan.master_weights


def test_run_turns_a_callback_off_for_one_fit():
    callbacks = [LossScaling(loss_scale=8), MasterWeights(), ThroughputMeter()]
    learn = toy(cbs=callbacks)
    for callback in callbacks:
        callback.run = False
    assert observed(learn) == ({(torch.float16, torch.float32)}, {1}) and callbacks[2].samples == 0
    assert observed(learn) == ({(torch.float16, torch.float16)}, {8}) and callbacks[2].samples == 32
