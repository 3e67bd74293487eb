import warnings

import pytest
import torch
import transformers
from fastai.callback.core import Callback
from torch import nn

from fastai_mpt import TensorCoreCheck
from fastai_mpt.core.hardware import gpu_named
from support import NATIVE, convnet, images, on, rows, toy


def dense(width, classes=1):
    return lambda: nn.Sequential(
        nn.Linear(8, 256), nn.Linear(256, width), nn.Linear(width, 256), nn.Linear(256, classes)
    )


def faults(learn, gpu="V100", **arguments):
    return {(f.layer, f.dimension, f.size, f.suggested) for f in learn.check_shapes(gpu, **arguments).findings}


@pytest.mark.parametrize(
    "width, gpu, precision, suggested",
    [(250, "V100", None, 256), (252, "A100", "fp32", None), (136, "V100", None, None), (136, "A100", None, 192)]
    + [(250, "GTX 1080 Ti", None, None), (250, "GTX 1660", None, None), (256, "H100", None, None)],
)
def test_the_rules_depend_on_the_gpu_and_the_type(width, gpu, precision, suggested):
    expected = {("1", "output features", width, suggested), ("2", "input features", width, suggested)}
    assert faults(toy(model=dense(width)), gpu, precision=precision) == (expected if suggested else set())


def test_no_noise_about_a_stem_a_small_head_or_depthwise_layers():
    assert faults(toy("cpu", lambda: convnet().insert(3, nn.Conv2d(8, 8, 3, groups=8)), images())) == set()
    assert faults(toy(model=dense(256, classes=37), loss_func=lambda p, t: p.mean())) == set()


def test_the_batch_matters_for_dense_layers_only():
    assert faults(toy(model=dense(256), bs=30)) == {("(all dense layers)", "batch", 30, 32)}
    assert faults(toy("cpu", convnet, images(), bs=30)) == set()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.rnn = nn.Parameter(torch.randn(8, 60)), nn.LSTM(60, 20, batch_first=True)
        self.grouped = nn.Conv1d(24, 24, 15, padding=7, groups=4)

    def forward(self, x):
        x = self.rnn((x @ self.matrix)[:, None].expand(-1, 8, -1))[0]
        return self.grouped(x.repeat(1, 3, 1)).mean((1, 2))[:, None]


def test_functional_calls_rnns_and_groups_count():
    found = faults(toy(model=Functional))
    assert {("", "output features", 60, 64), ("rnn", "hidden size", 20, 24)} <= found
    assert ("grouped", "input channels per group", 6, 8) in found


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_hugging_face_model(attention):
    config = transformers.GPT2Config(vocab_size=1001, n_embd=36, n_layer=1, n_head=3, attn_implementation=attention)
    tokens = torch.zeros(8, 64, dtype=torch.long)
    learn = toy("cpu", lambda: transformers.GPT2LMHeadModel(config), (tokens, tokens), (tokens, tokens))
    learn.loss_func = lambda output, target: output.logits.mean()
    found = faults(learn)
    assert {("lm_head", "vocabulary", 1001, 1008), ("transformer.h.0.attn", "head size", 12, 16)} <= found
    assert ("transformer.h.0.mlp.c_fc", "input features", 36, 40) in found
    report = learn.check_shapes("V100", measure=True)
    assert report.findings[0].layer == "lm_head" and all(finding.speedup > 0 for finding in report.findings)


def test_without_a_gpu_it_says_which_rules_it_assumed():
    assert "RTX 3090, assumed" in toy().check_shapes().rules
    with pytest.raises(ValueError, match="V100 cannot run precision='bf16'"):
        toy().check_shapes("V100", "bf16")


def shape_warnings(learn):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn.fit(2)
        learn.fit(1)
    return [str(warning.message) for warning in caught if "tensor cores" in str(warning.message)]


def test_the_callback_warns_once_and_only_about_what_matters():
    (message,) = shape_warnings(toy(model=dense(250), cbs=TensorCoreCheck("V100")))
    assert "250" in message and "256" in message
    minor = toy(model=lambda: dense(10)().insert(1, nn.Linear(256, 256)), cbs=TensorCoreCheck("V100"))
    assert faults(minor) and not shape_warnings(minor)


@pytest.mark.parametrize("gpu, count", [(None, 0), ("A100", 1), ("GTX 1080 Ti", 0)])
def test_to_mpt_warns_only_where_there_are_tensor_cores(gpu, count):
    learn = on(gpu_named(gpu) if gpu else NATIVE, toy(model=dense(250)), "bf16")
    assert len(shape_warnings(learn)) == count


def test_slow_sizes_stand_in_the_first_line():
    assert str(toy(model=dense(250)).to_mpt("fp16").check_shapes("V100")).startswith(
        "Yes, by rule, but 98% of the work"
    )


@pytest.mark.parametrize("convert", ["to_fp16", "to_bf16", "to_mpt"])
def test_without_a_gpu_the_answer_is_no(convert):
    assert getattr(toy(model=dense(256)), convert)().check_shapes().verdict.startswith("No: ")


@pytest.mark.parametrize("gpu", ["V100", "A100"])
def test_an_lstm_that_stays_in_fp32_is_not_counted_as_16_bits(gpu):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.mix, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, 8), nn.Linear(8, 1)

        def forward(self, x):
            return self.head(self.mix(self.rnn(x)[0][:, -1]))

    verdict = toy(model=Recurrent, data=rows(8, (16, 8))).to_mpt("fp16", keep_fp32=["rnn"]).check_shapes(gpu).verdict
    assert verdict.startswith("Partly") and "would run 0% of the arithmetic in 16 bits" in verdict


def test_callbacks_see_no_wrapper_while_the_check_records():
    seen = []
    looks = Callback(after_pred=lambda cb: seen.extend("forward" in vars(module) for module in cb.model.modules()))
    assert shape_warnings(toy(model=dense(250), cbs=[TensorCoreCheck("V100"), looks])) and not any(seen)
