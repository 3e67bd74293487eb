"Small Learners, faults to inject, and checks that several test files share"

import copy
import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.torch_core import set_seed
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fastai_mpt import choose
from fastai_mpt.computation import Computation, Speedups
from fastai_mpt.core import hardware
from fastai_mpt.core.hardware import describe_cpu
from fastai_mpt.core.scopes import is_aside
from fastai_mpt.options import DTYPES

PATCHES = pytest.MonkeyPatch()  # undone after each test
NATIVE = describe_cpu("a bf16 CPU", {"amx_bf16"})


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 1))


def with_batchnorm():
    return mlp(nn.BatchNorm1d(16))


def overflowing():
    "Layer '1' gives values beyond fp16's range, which the LayerNorm brings back"
    model = mlp(nn.Linear(16, 16), nn.LayerNorm(16))
    model[1].weight.data.uniform_(-6e4, 6e4)
    return model


def convnet():
    body = (
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.AdaptiveAvgPool2d(1),
    )
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(8, 1))


def rows(n=32, shape=(8,)):
    x = torch.randn(n, *shape, generator=torch.Generator().manual_seed(1))
    return x, x.flatten(1)[:, :3].sum(1, keepdim=True).sin()


def images(n=32):
    return rows(n, (3, 6, 6))


def without_batch(data, index, bs=8):
    return tuple(torch.cat([t[: index * bs], t[(index + 1) * bs :]]) for t in data)


def toy(device="cpu", model=mlp, data=None, valid=None, bs=8, shuffle=False, bars=False, **kwargs):
    "A seeded, silent Learner"
    set_seed(0)
    data = rows() if data is None else data
    valid = rows(16, data[0].shape[1:]) if valid is None else valid
    loaders = (
        DataLoader(list(zip(*data, strict=True)), bs, shuffle=shuffle),
        DataLoader(list(zip(*valid, strict=True)), 8),
    )
    learn = Learner(
        DataLoaders(*loaders, device=device), model().to(device), **{"loss_func": nn.MSELoss(), "lr": 0.01} | kwargs
    )
    return learn if bars else silent(learn)


def described_as(described):
    "For the rest of the test, every device is `described`, and no model is too small for 16 bits"
    PATCHES.setattr(hardware, "describe", lambda device: described)
    PATCHES.setattr(choose, "FEWEST_MULTIPLICATIONS", 0.1)


def on(described, learn, *args, **kwargs):
    "`learn.to_mpt(...)`, as it would decide on the hardware `described`"
    described_as(described)
    return learn.to_mpt(*args, **kwargs)


def following(plan, model, device):
    "A context in which calls of `model` follow `plan`"
    learn = SimpleNamespace(model=model, loss_func=None, dls=SimpleNamespace(device=device))
    return Computation(learn, plan, Speedups()).wrappers


def replays(learn):
    return learn.mpt.speedups.graph.last


def pinned(text, learn):
    "`learn` after the call that ends `text`"
    return eval("learn.to_mpt(" + text.rpartition("to_mpt(")[2], {"learn": learn})


class SyncLog:
    "Notes, with a 'sync' between them for each sync on the virtual GPU"

    def __init__(self, counts):
        self.counts, self.entries, self.seen = counts, [], counts.syncs

    def note(self, text, x=None):
        self.entries += [*["sync"] * int(self.counts.syncs - self.seen), text]
        self.seen = self.counts.syncs
        return x

    def between(self, text):
        "What happened from each note of `text` to the next"
        return [part.split() for part in " ".join(self.entries).split(text)[1:]]


@contextmanager
def only(room):
    "The GPU lets this process reserve `room` more bytes"
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Spy(nn.Module):
    "Notes what passes through it, in extra passes too, which mute hooks and put attributes back"

    seen = []

    def forward(self, x):
        Spy.seen.append((len(x), x.dtype, x.is_contiguous()))
        return x

    @staticmethod
    def samples():
        "The number since the last call"
        count, Spy.seen = sum(rows for rows, *_ in Spy.seen), []
        return count


def silent(learn):
    learn.remove_cb(ProgressCallback)
    learn.logger = ignore
    return learn


def ignore(*args):
    pass


class At(Callback):
    "Call `action(learn)` at `event` of training batch `batch` (counted from the start of the fit; None for all)"

    def __init__(self, event, action, batch=1, order=0):
        self.at, self.action, self.batch, self.order, self.index = event, action, batch, order, -1

    def __call__(self, event):
        self.index += event == "before_batch" and self.learn.training
        if event == self.at and (self.learn.training or "epoch" in event) and self.batch in (None, self.index):
            self.action(self.learn)


def raising(error):
    def action(*args):
        raise error

    return action


def snapshot(learn):
    "The weights, buffers and optimizer state"
    state = {name: tensor.detach().cpu().clone() for name, tensor in learn.model.state_dict().items()}
    if learn.opt is not None and isinstance(saved := learn.opt.state_dict()["state"], list):
        for index, entries in enumerate(copy.deepcopy(saved)):
            state |= {f"opt.{index}.{key}": torch.as_tensor(value).cpu() for key, value in entries.items()}
    return state


def assert_same(a, b, tolerance=0.0):
    a, b = (snapshot(x) if isinstance(x, Learner) else x for x in (a, b))
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance)


def flat_weights(learn):
    return nn.utils.parameters_to_vector(learn.model.parameters()).detach().cpu().clone()


def unnoticed(hook):
    "`hook`, passed off as one of torch's. Predictions that a user's hook watches would take another route"
    hook.__module__ = "torch"
    return hook


def watch_dtypes(layer, disguise=lambda hook: hook):
    "A set that collects the types of the outputs of `layer`"
    seen = set()
    layer.register_forward_hook(disguise(lambda module, inputs, output: seen.add(output.dtype)))
    return seen


def fit_in_16_bits(learn, *args, layer=0, **kwargs):
    "Fit, and prove that `layer` computed in the precision that was asked for"
    module, seen = learn.model.get_submodule(str(layer)), set()
    with module.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype)):
        learn.fit(*args, **kwargs)
    assert DTYPES[learn.mpt.options.precision] in seen and learn.mpt.options.precision != "fp32"
    return learn


def assert_at_rest(learn):
    "An ordinary, finite fp32 Learner, in a process with nothing switched on"
    assert torch.is_grad_enabled() and torch._C._is_torch_function_enabled() and not is_aside()
    assert not torch._C._len_torch_function_stack()
    assert not _get_current_dispatch_mode_stack()
    assert not any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda"))
    assert torch.backends.cuda.flash_sdp_enabled()
    for p in learn.model.parameters():
        assert isinstance(p, nn.Parameter) and p.dtype == torch.float32 and p.is_contiguous()
        assert p.isfinite().all() and (p.grad is None or p.grad.isfinite().all())
    assert all(buffer.isfinite().all() for buffer in learn.model.buffers())
    assert not any("forward" in vars(module) for module in learn.model.modules())
