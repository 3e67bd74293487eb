"CPU kernels for the operations that only CUDA has."

import torch

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")


def kernel(*keys):
    def register(function):
        for key in keys or ("CPU",):
            library.impl(function.__name__, function, key)
        return function

    return register


@kernel()
def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    return *aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps), torch.empty(
        0, dtype=torch.uint8
    )


@kernel()
def cudnn_batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_scale, eps, reserve):
    return aten.native_batch_norm_backward(
        grad, x, weight, mean, variance, saved_mean, saved_scale, True, eps, [True] * 3
    )


@kernel()
def cudnn_grid_sampler(x, grid):
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


@kernel()
def cudnn_grid_sampler_backward(x, grid, grad):
    return aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])


def _attention(q, k, bias, p, is_causal, scale, seed):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    kept = (torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= p) / (1 - p) if p else 1
    return aten._safe_softmax(scores, -1), kept, scale


@kernel()
def _scaled_dot_product_efficient_attention(q, k, v, bias, with_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    seed = torch.randint(2**31, ()) if dropout_p else torch.tensor(0)
    weights, kept, _ = _attention(q, k, bias, dropout_p, is_causal, scale, seed)
    output = ((weights * kept) @ v).transpose(1, 2).contiguous().transpose(1, 2)  # the real kernel's layout
    return output, torch.zeros(q.shape[:3]), seed, torch.tensor(0)


@kernel()
def _scaled_dot_product_efficient_attention_backward(
    grad, q, k, v, bias, out, sums, seed, offset, p, wanted, is_causal=False, *, scale=None
):
    weights, kept, scale = _attention(q, k, bias, p, is_causal, scale, seed)
    of_weights = grad @ v.mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    return of_scores @ k * scale, of_scores.mT @ q * scale, (weights * kept).mT @ grad, of_scores if wanted[3] else None


@kernel()
def _scaled_dot_product_flash_attention(q, k, v, dropout_p=0.0, is_causal=False, with_mask=False, *, scale=None):
    output, sums, seed, offset = _scaled_dot_product_efficient_attention(
        q, k, v, None, True, dropout_p, is_causal, scale=scale
    )
    return output, sums, None, None, q.shape[2], k.shape[2], seed, offset, torch.empty(0)


@kernel()
def _scaled_dot_product_flash_attention_backward(
    grad, q, k, v, out, sums, _q, _k, max_q, max_k, p, is_causal, seed, offset, *, scale=None
):
    arguments = grad, q, k, v, None, out, sums, seed, offset, p, [False] * 4, is_causal
    return _scaled_dot_product_efficient_attention_backward(*arguments, scale=scale)[:3]


def _biased(gates, bias):
    return gates if bias is None else gates + bias.to(gates.dtype)


@kernel("AutogradCUDA", "CUDA")
def _thnn_fused_lstm_cell(x, h, c, x_bias=None, h_bias=None):
    i, f, g, o = (_biased(x, x_bias) + _biased(h, h_bias)).chunk(4, 1)
    c = f.sigmoid() * c.to(x.dtype) + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, x.new_empty(0)


@kernel("AutogradCUDA", "CUDA")
def _thnn_fused_gru_cell(x, h, state, x_bias=None, h_bias=None):
    (xr, xz, xn), (hr, hz, hn) = _biased(x, x_bias).chunk(3, 1), _biased(h, h_bias).chunk(3, 1)
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    return new + (xz + hz).sigmoid() * (state.to(x.dtype) - new), x.new_empty(0)


def _without_cudnn(name):
    op = getattr(getattr(aten, name.split(".")[0]), name.split(".")[1])

    def run(*args):
        enabled = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(False)
        try:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
        finally:
            torch._C._set_cudnn_enabled(enabled)

    for key in ("AutogradCUDA", "CUDA"):
        library.impl(name, run, key)


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _without_cudnn(f"{_name}.input")
    _without_cudnn(f"{_name}.data")
torch._use_cudnn_rnn_flatten_weight = lambda: False
torch.backends.cuda.enable_cudnn_sdp(False)
