import pytest
import torch
from fastai.torch_core import TensorImage
from torch import nn

from fastai_mpt.callback.operations import operations_of
from fastai_mpt.plan import Plan
from fastai_mpt.speed.kernels import depthwise_backward
from support import (
    assert_at_rest,
    assert_same,
    convnet,
    fit_in_16_bits,
    flat_weights,
    following,
    images,
    toy,
    watch_dtypes,
)


def depthwise(size, **arguments):
    torch.manual_seed(0)
    return nn.Conv2d(4, 4, size, groups=4, **arguments)


def rerouted(conv):
    return lambda x: depthwise_backward(conv, conv, x)


def passes(route, conv, x):
    y = route(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *conv.parameters()])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "conv, size",
    [
        (depthwise(5, padding=2), (6, 7)),
        (depthwise(5, padding=2, stride=2, bias=False), (6, 7)),
        (depthwise(7, padding=3), (1, 1)),
        (depthwise(3, padding=1), (2, 2)),
        (depthwise((2, 8), padding=(0, 5), stride=(1, 3)), (4, 9)),
        (depthwise(4, stride=4), (9, 11)),
    ],
)
def test_the_same_values_and_gradients_from_narrow_strips(conv, size, layout):
    conv = conv.double().to(memory_format=layout)
    x = torch.randn(2, 4, *size).double().contiguous(memory_format=layout).requires_grad_()
    with operations_of(conv) as ops:
        results = passes(rerouted(conv), conv, x)
    assert_same(results, passes(conv, conv, x), 1e-10)
    _, _, *strips = (op.sizes["taps"] for op in ops if op.kind == "conv")
    assert sum(strips) == conv.weight[0].numel() and max(strips) <= 3 * conv.kernel_size[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_only_a_strided_inputs_gradient_is_computed_in_fp32(dtype):
    conv, x = depthwise(3, padding=1, stride=2), torch.randn(2, 4, 6, 6, requires_grad=True)
    with operations_of(conv) as ops:
        y, *gradients = passes(torch.autocast("cpu", dtype)(rerouted(conv)), conv, x)
    assert [op.dtype for op in ops if op.kind == "conv"] == [dtype, torch.float32, dtype]
    assert_same((y.float(), *gradients), passes(conv, conv, x), 0.05)


def test_a_gradient_penalty_can_differentiate_it_twice():
    conv, x = depthwise(5, padding=2, stride=2).double(), torch.randn(1, 4, 5, 5).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, *weights: rerouted(conv)(x), (x, *conv.parameters()))


def test_an_image_keeps_its_type_and_may_be_changed_in_place():
    conv, x = depthwise(5, padding=2), TensorImage(torch.randn(2, 4, 6, 6), source="a file").requires_grad_()
    results = passes(lambda x: rerouted(conv)(x).relu_(), conv, x)
    assert type(results[0]) is TensorImage and results[0].source == "a file"
    assert_same(results, passes(lambda x: conv(x).relu_(), conv, x), 1e-4)


def test_a_fit_agrees_with_torchs_own_route(device, mode):
    def model():
        return convnet().insert(3, nn.Conv2d(8, 8, 5, stride=2, padding=2, groups=8))

    ours, stock = (
        fit_in_16_bits(toy(device, model, images()).to_mpt(**mode, kernels=kernels), 2, 1e-3, layer=3)
        for kernels in (["depthwise_backward"], [])
    )
    assert_same(flat_weights(ours), flat_weights(stock), 2e-3)
    assert_at_rest(ours)


@pytest.mark.parametrize("kernels", [(), ("depthwise_backward",)])
@pytest.mark.parametrize(
    "size, stride, padding, shape", [(5, 2, 2, (5, 1)), (7, 2, 3, (2, 1)), (2, 3, 1, (2, 2)), (5, 2, 2, (9, 9))]
)
def test_bf16_gradients_are_right_on_inputs_narrower_than_the_stride(size, stride, padding, shape, kernels):
    conv, x = nn.Conv2d(16, 16, size, stride, padding, groups=16), torch.randn(4, 16, *shape, requires_grad=True)
    exact, model = passes(conv, conv, x), nn.Sequential(conv)
    seen = watch_dtypes(conv)
    with following(Plan("bf16", channels_last=True, kernels=tuple(kernels)), model, x.device):
        results = passes(model, conv, x)
    assert seen == {torch.bfloat16}
    for ours, expected in zip(results, exact, strict=True):
        assert (ours - expected).norm() < 0.02 * expected.norm()
