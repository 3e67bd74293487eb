import pytest
import torch
from torch import nn

from fastai_mpt.callback.operations import operations_of


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    "layer, shape, multiplications",
    [
        (nn.Linear(8, 16), (4, 5, 8), 20 * 8 * 16),
        (nn.Conv2d(8, 16, 3, groups=4), (2, 8, 6, 6), 2 * 16 * 16 * 2 * 9),
        (nn.ConvTranspose2d(8, 16, 2, 2), (2, 8, 3, 3), 2 * 9 * 8 * 16 * 4),
        (nn.LSTM(8, 16), (5, 4, 8), 20 * 64 * 24),
        (nn.GRU(8, 16), (5, 4, 8), 20 * 48 * 24),
        (Attention(), (2, 3, 5, 8), 6 * 25 * 8 * 2),
    ],
)
def test_arithmetic_is_counted_forward_and_backward(layer, shape, multiplications):
    with operations_of(layer) as ops:
        output = layer(torch.randn(shape, requires_grad=True))
        forward = sum(op.flops for op in ops)
        (output[0] if isinstance(output, tuple) else output).sum().backward()
    assert forward == 2 * multiplications
    assert sum(op.flops for op in ops) == pytest.approx(3 * forward, rel=0.05)
