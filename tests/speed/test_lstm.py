import pytest
import torch
from fastai.text.data import TensorText
from fastai.text.models.awdlstm import WeightDropout
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from fastai_mpt.callback.operations import operations_of
from fastai_mpt.core.layers import Wrappers
from fastai_mpt.core.tensors import floats_in, upcast
from fastai_mpt.speed.kernels import kernel_wrappers
from support import assert_at_rest, assert_same, flat_weights, rows, toy


def passes(model, *inputs, kernels=("lstm_matmul",), dtype=None):
    "The outputs and all gradients, and the operations that ran"
    torch.manual_seed(0)
    with Wrappers(kernel_wrappers(model.modules(), kernels)), operations_of(model) as ops:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            outputs = floats_in(model(*inputs))
        loss = sum((output * torch.randn(output.shape)).sum() for output in outputs)
        leaves = [tensor for tensor in (*floats_in(inputs), *model.parameters()) if tensor.requires_grad]
        return [*outputs, *torch.autograd.grad(loss, leaves)], ops


def is_rerouted(ops):
    kinds = {op.kind for op in ops}
    return "matmul" in kinds and "rnn" not in kinds


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(
    "arguments, shape",
    [
        ({}, (5, 3, 4)),
        ({}, (1, 3, 4)),
        ({"bias": False, "batch_first": True}, (3, 5, 4)),
        ({"num_layers": 3, "bidirectional": True, "dropout": 0.4}, (5, 3, 4)),
        ({"num_layers": 2, "batch_first": True}, (5, 4)),
    ],
)
def test_the_same_values_and_gradients_as_torchs_lstm(arguments, shape, has_state):
    lstm, x = nn.LSTM(4, 6, **arguments), torch.randn(shape, requires_grad=True)
    state = [tuple(torch.randn_like(part).requires_grad_() for part in lstm(x)[1])] if has_state else []
    results, ops = passes(lstm, x, *state)
    assert is_rerouted(ops)
    assert_same(results, passes(lstm, x, *state, kernels=())[0], 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_stay_close_to_fp32_over_a_long_sequence(dtype):
    lstm, x = nn.LSTM(8, 16, 2), torch.randn(200, 3, 8)
    results, ops = passes(lstm, x, dtype=dtype)
    assert {op.dtype for op in ops if op.kind == "matmul"} == {result.dtype for result in results[:3]} == {dtype}
    for ours, exact in zip(upcast(results), passes(lstm, x, kernels=())[0], strict=True):
        assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


def test_fastais_weight_dropout_and_text_tensors():
    model, x = WeightDropout(nn.LSTM(4, 6, batch_first=True), 0.5), TensorText(torch.randn(3, 5, 4))
    results, ops = passes(model, x)
    assert is_rerouted(ops) and type(results[0]) is TensorText
    assert_same(results, passes(model, x, kernels=())[0], 1e-5)


def test_frozen_weights():
    lstm, x = nn.LSTM(4, 6).requires_grad_(False), torch.randn(5, 3, 4, requires_grad=True)
    assert_same(passes(lstm, x)[0], passes(lstm, x, kernels=())[0], 1e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_packed_sequences_and_projections_take_torchs_route():
    packed = pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    for lstm, x in ((nn.LSTM(4, 6), packed), (nn.LSTM(4, 6, proj_size=2), torch.randn(5, 3, 4))):
        assert_same(passes(lstm, x)[0], passes(lstm, x, kernels=())[0])


def test_an_empty_sequence_gets_torchs_own_error():
    with pytest.raises(RuntimeError, match="sequence length"):
        passes(nn.LSTM(4, 6), torch.randn(0, 3, 4))


def test_a_gradient_penalty_can_differentiate_it_twice():
    lstm, x = nn.LSTM(2, 3).double(), torch.randn(3, 2, 2).double().requires_grad_()
    with Wrappers(kernel_wrappers(lstm.modules(), ("lstm_matmul",))):
        assert torch.autograd.gradgradcheck(lambda x, *weights: tuple(floats_in(lstm(x))), (x, *lstm.parameters()))


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        outputs = self.lstm(x)[0]
        return self.head(outputs[:, -1])


def test_a_fit_in_16_bits_agrees_with_fp32(device, mode):
    ours, stock = (toy(device, Reads, rows(32, (5, 4))) for _ in range(2))
    seen = set()
    ours.model.lstm.register_forward_hook(lambda module, inputs, output: seen.add(output[0].dtype))
    ours.to_mpt(**mode, kernels=["lstm_matmul"]).fit(2, 1e-3)
    stock.fit(2, 1e-3)
    assert seen == {ours.mpt.plan.dtype} and ours.mpt.n_skipped == 0
    assert_same(flat_weights(ours), flat_weights(stock), 3e-3)
    assert_at_rest(ours)


def test_compiling_does_not_unroll_the_sequence():
    graphs = []
    learn = toy("cpu", Reads, rows(32, (40, 4)))
    learn.to_mpt("bf16", kernels=["lstm_matmul"], compile={"backend": lambda graph, _: graphs.append(graph) or graph})
    learn.fit(2)
    assert learn.mpt.speedups.compiler.failure is None and 0 < sum(len(graph.graph.nodes) for graph in graphs) < 40


def test_the_state_may_be_overwritten_before_the_backward_pass():
    lstm, x, state = nn.LSTM(4, 6), torch.randn(5, 3, 4), tuple(torch.randn(1, 3, 6) for _ in range(2))
    expected = torch.autograd.grad(lstm(x, state)[0].sum(), lstm.weight_hh_l0)
    with Wrappers(kernel_wrappers(lstm.modules(), ("lstm_matmul",))):
        outputs, _ = lstm(x, state)
    for part in state:
        part.zero_()
    assert_same(torch.autograd.grad(outputs.sum(), lstm.weight_hh_l0), expected, 1e-5)
