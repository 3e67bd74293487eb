import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastai_mpt.callback.operations import operations_of
from fastai_mpt.core.layers import Wrappers
from fastai_mpt.speed.kernels import kernel_wrappers
from support import assert_at_rest, toy


@pytest.mark.parametrize("conv", [nn.Conv2d(16, 24, 1), nn.Conv2d(16, 24, 1, stride=2, bias=False)])
def test_pointwise_matmul_takes_another_route_to_the_same_values_and_gradients(conv):
    x = torch.randn(2, 16, 3, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    results, routes = [], []
    for kernels in ((), ("pointwise_matmul",)):
        with Wrappers(kernel_wrappers(conv.modules(), kernels)), operations_of(conv) as ops:
            y = conv(x)
        routes.append([(op.kind, op.bytes) for op in ops])
        results.append((y, *torch.autograd.grad(y.square().sum(), [x, *conv.parameters()])))
    assert routes[0] != routes[1]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_pointwise_matmul_makes_one_product_for_a_frozen_layer_too(stride):
    conv = nn.Conv2d(64, 64, 1, stride, bias=False).requires_grad_(False)
    x = torch.randn(2, 64, 5, 5).contiguous(memory_format=torch.channels_last)
    with Wrappers(kernel_wrappers(conv.modules(), ("pointwise_matmul",))), torch.profiler.profile() as profile:
        y = conv(x)
    assert {event.key for event in profile.key_averages()} & {"aten::mm", "aten::bmm"} == {"aten::mm"}
    torch.testing.assert_close(y, conv(x))


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.head, self.flash = nn.Linear(8, 16), nn.Linear(16, 1), []

    def attend(self, x):
        self.flash.append(torch.backends.cuda.flash_sdp_enabled())
        return nn.functional.scaled_dot_product_attention(x, x, x)

    def forward(self, x):
        return self.head(checkpoint(self.attend, self.qkv(x).view(-1, 1, 2, 8), use_reentrant=False).flatten(1))


def test_math_attention_holds_for_recomputation_and_no_longer(device):
    learn = toy(device, Attends).to_mpt("bf16", kernels="math_attention")
    learn.fit(1)
    assert learn.model.flash == [False] * (4 * 2 + 2)
    assert_at_rest(learn)


CONVOLUTIONS = [
    ("pointwise_matmul", lambda: nn.Conv2d(16, 16, 1)),
    ("depthwise_backward", lambda: nn.Conv2d(16, 16, 5, padding=2, groups=16)),
]


@pytest.mark.parametrize("name, layer", CONVOLUTIONS)
def test_a_layer_may_be_called_by_keyword_and_may_have_its_own_forward(name, layer):
    conv, x = layer(), torch.randn(2, 16, 3, 4).contiguous(memory_format=torch.channels_last)
    expected = conv(x)
    with Wrappers(kernel_wrappers(conv.modules(), (name,))):
        assert len(kernel_wrappers(conv.modules(), (name,))) == 1  # our own wrapper is not taken for the user's
        torch.testing.assert_close(conv(input=x), expected)
    conv.forward = lambda x: -nn.Conv2d.forward(conv, x)
    with Wrappers(kernel_wrappers(conv.modules(), (name,))):
        torch.testing.assert_close(conv(x), -expected)


@pytest.mark.parametrize("name, layer", [*CONVOLUTIONS, ("lstm_matmul", lambda: nn.LSTM(4, 4))])
@pytest.mark.parametrize(
    "transform", [torch.func.grad, lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)]
)
def test_torchs_function_transforms_still_work(name, layer, transform):
    module, x = layer(), torch.randn((3, 2, 4) if name == "lstm_matmul" else (2, 16, 3, 4))
    gradient = transform(lambda x: module(x)[0].square().sum())
    with Wrappers(kernel_wrappers(module.modules(), (name,))):
        ours = gradient(x)
    torch.testing.assert_close(ours, gradient(x))
