import pytest
import torch
from torch import nn

from fastai_mpt import LossScaling, MasterWeights
from support import toy


@pytest.mark.parametrize(
    "given, precision",
    [("FP16", "fp16"), ("half", "fp16"), ("Float16", "fp16"), (torch.bfloat16, "bf16"), (torch.float32, "fp32")],
)
def test_spellings(given, precision):
    assert toy().to_mpt(given).mpt.precision == precision


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"precision": "fp8"}, "'fp8'.*'auto', 'bf16', 'fp16' or 'fp32'"),
        ({"precision": torch.float64}, "float64"),
        ({"precision": "fp32", "master_weights": True}, "master_weights=True needs 16-bit"),
        ({"precision": "bf16", "loss_scale": 128}, "loss_scale=128 is for fp16"),
        ({"precision": "bf16", "init_scale": 8}, "init_scale=8 is for fp16"),
        ({"loss_scale": 8, "growth_interval": 5}, "growth_interval=5 would do nothing"),
        ({"loss_scale": "static"}, "'static'.*'dynamic'"),
        ({"loss_scale": float("nan")}, "loss_scale=nan"),
        ({"loss_scale": True}, "loss_scale=True"),
        ({"growth_factor": 1}, "growth_factor=1.*above 1"),
        ({"backoff_factor": 2}, "backoff_factor=2.*below 1"),
        ({"growth_interval": 2.5}, "whole number"),
        ({"on_nonfinite": "ignore"}, "'fix', 'skip', 'raise'"),
        ({"channels_last": "yes"}, "'auto', True, False"),
        ({"fused": None}, "fused=None"),
        ({"meters": "no"}, "meters='no'"),
        ({"kernels": ["fast"]}, "'fast'.*pointwise_matmul"),
        ({"compile": "max-autotune"}, "compile='max-autotune'"),
        ({"compile": {"mod": 1}}, "'mod'.*'mode'"),
        ({"keep_fp32": ["22"]}, "'22' matches no layer.*Did you mean '2'"),
        ({"keep_fp32": nn.Conv2d}, "Conv2d.*matches no layer"),
        ({"keep_fp32": nn.Linear(1, 1)}, "not a copy"),
        ({"keep_fp32": [0]}, "names, globs, classes or modules, not 0"),
    ],
)
def test_a_wrong_argument_fails_at_the_call_and_changes_nothing(arguments, words):
    learn = toy().to_mpt("bf16")
    learn.model.half()
    before = list(learn.cbs)
    with pytest.raises((ValueError, TypeError), match=words):
        learn.to_mpt(**arguments)
    assert list(learn.cbs) == before and learn.model[0].weight.dtype == torch.float16


@pytest.mark.parametrize("callback", [LossScaling, MasterWeights])
def test_callbacks_that_need_to_mpt_say_so(callback):
    with pytest.raises(ValueError, match="to_mpt"):
        toy(cbs=callback()).fit(1)
