import pytest
import torch
from torch import nn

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
        ({"init_scale": 1e39}, "init_scale=1e\\+39.*below 3.4"),
        ({"loss_scale": 10**400}, "loss_scale=1000.*below 3.4"),
        ({"chanels_last": True}, "chanels_last=.* is not an argument of to_mpt. Did you mean 'channels_last'"),
        ({"dynamic": False}, "dynamic=False.*loss_scale=512"),
        ({"flat_master": True}, "master_weights=True"),
        ({"clip": 0.1}, r"GradientClip\(0.1\)"),
        ({"max_loss_scale": 1024}, "init_scale=1024"),
        ({"scale_wait": 500}, "growth_interval=500"),
        ({"dtype": "bf16"}, r"precision first: to_mpt\('bf16'\)"),
        ({"dtype": torch.half}, r"to_mpt\(torch.float16\)"),
        ({"keep_fp32": ""}, "names no layer"),
        ({"keep_fp32": ["0", " "]}, "names no layer"),
        ({"keep_fp32": "Linear"}, "pass the class Linear"),
        ({"keep_fp32": "tanh"}, "pass the class Tanh"),
        ({"amp_mode": "bf16"}, r"to_mpt\('bf16'\)"),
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


def test_other_words_may_have_any_case():
    options = toy().to_mpt(" Auto", on_nonfinite="RAISE", kernels="Cuda_Graph", loss_scale="Dynamic").mpt.options
    assert (options.on_nonfinite, options.kernels, options.scaling) == ("raise", ("cuda_graph",), {})


def test_no_arguments_for_the_compiler_still_means_compiling():
    assert toy().to_mpt(compile={}).mpt.options.compile is True


def test_the_keys_of_compile_may_have_any_case():
    learn = toy().to_mpt("fp32", compile={" Backend": "eager"})
    learn.fit(1)
    assert learn.mpt.plan.compile == {"backend": "eager"} and learn.mpt.speedups.compiler.failure is None


@pytest.mark.parametrize("data", [5, 0.5])
@pytest.mark.parametrize("analysis", ["mpt_report", "check_shapes", "bs_find"])
def test_a_number_is_no_data(analysis, data):
    with pytest.raises(TypeError, match=f"data={data} is a number"):
        getattr(toy(), analysis)(data=data)
