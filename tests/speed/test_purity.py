import math
import time
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
from fastai.callback.hook import hook_output
from fastai.layers import Lambda
from fastai.tabular.model import TabularModel
from fastai.vision.learner import create_vision_model
from torch import nn
from torchvision.models import resnet18

from fastai_mpt.speed.graph_capture import CannotReplay
from fastai_mpt.speed.graph_purity import check_purity

temperature = 2.0


@pytest.mark.parametrize(
    "model",
    [
        lambda: create_vision_model(resnet18, 2, pretrained=False),
        lambda: timm.create_model("test_vit"),
        lambda: TabularModel([(3, 2)], 2, 1, [8], y_range=(0, 1)),
        lambda: nn.TransformerEncoderLayer(8, 2, 8),
    ],
)
def test_library_models_are_trusted(model):
    assert check_purity(model()) is True


def scaled(x):
    return x / math.sqrt(x.shape[-1])


class Own(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.rates, self.unused = [0.1, temperature], SimpleNamespace()

    def forward(self, x):
        return sum(F.dropout(scaled(super(Own, self).forward(x)), rate) for rate in self.rates)


def test_own_code_may_use_functions_libraries_and_plain_attributes():
    assert check_purity(Own()) is False


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(gain=2)

    def forward(self, x):
        return x * self.config.gain


class Shared(nn.Module):
    gain = 2

    @torch.no_grad()
    def forward(self, x):
        return x * self.gain


def cooled(x):
    return x / temperature


def imports(x):
    import os

    return x * os.getpid()


def closure(gain=2):
    return lambda x: x * gain


class Helper:
    def __init__(self):
        self.gain = temperature


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.weight.mask = 1

    def forward(self, x):
        return x * getattr(self.weight, "mask", 1)


def hooked(register):
    layer = nn.Linear(2, 2)
    register(layer)
    return layer


@pytest.mark.parametrize(
    "layer, reason",
    [
        (Lambda(lambda x: [cooled(row) for row in x]), "cooled uses 'temperature'"),
        (Lambda(closure()), "uses 'gain'"),
        (Lambda(lambda x: x * time.time()), "uses 'time'"),
        (Lambda(lambda x: print(x) or x), "uses 'print'"),
        (Lambda(imports), "imports 'os'"),
        (Lambda([].append), "calls 'func'"),
        (Lambda(lambda x, gains=[2]: x * gains[0]), "uses 'gains'"),  # noqa: B006
        (Lambda(lambda x: x * Helper().gain), "Helper.__init__ uses 'temperature'"),
        (Lambda(lambda x: x + torch.ones(1).to(x, non_blocking=True)), "uses 'non_blocking'"),
        (Masked(), "the attribute 'mask'"),
        (nn.LSTM(2, 2, 2, dropout=0.1), "cuDNN's own dropout"),
        (hooked(lambda layer: setattr(layer, "kept", hook_output(layer))), "has a hook"),
        (Configured(), "the attribute 'config'"),
        (Shared(), "the attribute 'gain'"),
        (hooked(hook_output), r"layer '0' \(Linear\) has a hook"),
        (hooked(lambda layer: layer.register_full_backward_hook(print)), "has a hook"),
        (nn.SyncBatchNorm(2), "cannot be recorded"),
    ],
)
def test_what_cannot_be_watched_is_named(layer, reason):
    with pytest.raises(CannotReplay, match=reason):
        check_purity(nn.Sequential(layer))


def test_a_patched_library_class_and_a_global_hook_are_noticed(monkeypatch):
    with nn.modules.module.register_module_forward_hook(print), pytest.raises(CannotReplay, match="all modules"):
        check_purity(nn.ReLU())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: cooled(x))
    with pytest.raises(CannotReplay, match="temperature"):
        check_purity(nn.ReLU())


def test_a_helper_that_another_package_adds_to_all_modules_matters_only_if_it_is_used(monkeypatch):
    monkeypatch.setattr(nn.Module, "cool", lambda self, x: cooled(x), raising=False)
    assert check_purity(nn.ReLU())
    with pytest.raises(CannotReplay, match="'cool'"):
        check_purity(Lambda(lambda x: nn.ReLU().cool(x)))
