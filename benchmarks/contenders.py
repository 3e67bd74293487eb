"The ways of training a workload that the benchmark compares"

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from io import StringIO
from typing import Any

import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import nn

from benchmarks.workloads import DEVICE, ON_GPU, Workload
from fastai_mpt.core.device import now
from fastai_mpt.core.tensors import upcast
from fastai_mpt.options import DTYPES

LEAD_IN = 10 if ON_GPU else 1  # batches that pay for what happens once a fit, such as recording a CUDA graph
GPU_PASS = 100  # batches; to_mpt() records no graph for a pass that is too short to repay it


class Stopwatch:
    "Times the steady steps of a pass from inside the loader, since a callback would change how the steps run"

    def __init__(self, batches: int) -> None:
        self.batches, self.loaded, self.times = batches, 0, list[float]()

    def __call__(self, batch: Any) -> Any:
        if self.loaded in (LEAD_IN, self.batches - 1):
            self.times.append(now(DEVICE))
        self.loaded += 1
        return batch

    @property
    def step_seconds(self) -> float:
        return (self.times[1] - self.times[0]) / (self.batches - 1 - LEAD_IN)


class PlainAutocast(Callback):
    "What a user would write by hand: autocast around the model and the loss, and nothing checked"

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def before_batch(self) -> None:
        self.context = torch.autocast(DEVICE.type, self.dtype)
        self.context.__enter__()

    def after_pred(self) -> None:
        self.learn.pred = upcast(self.pred)

    def after_loss(self) -> None:
        self.context.__exit__(None, None, None)


class Fastai:
    "A Learner's own loop, with its recorder and progress bar"

    def __init__(self, workload: Workload, convert: Callable[[Learner], object]) -> None:
        self.learn, self.training = workload.learner(), workload.training
        self.batch = self.learn.dls.train.dataset[0]
        convert(self.learn)

    def __call__(self, steps: int) -> float:
        "Seconds for one step, over `steps` of them or more"
        batches = max(steps + LEAD_IN + 1, GPU_PASS if ON_GPU and hasattr(self.learn, "mpt") else 0)
        loader = self.learn.dls.loaders[0] = self.learn.dls.train.new([self.batch] * batches)
        loader.after_batch = stopwatch = Stopwatch(batches)
        with redirect_stdout(StringIO()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your generator is empty")  # there is no validation set
            if self.training:
                self.learn.fit(1)
            else:
                self.learn.validate(dl=loader)
        return stopwatch.step_seconds


def searching() -> AbstractContextManager:
    "A context in which cuDNN times its algorithms for each new shape"
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)


class Peer:
    "The hand-tuned loop: bare PyTorch, channels-last, fused AdamW, cuDNN's search, and autocast"

    def __init__(self, workload: Workload, precision: str, way: str = "eager") -> None:
        self.model, self.x, self.y = workload.build()
        self.precision, self.training = precision, workload.training
        if self.x.ndim == 4:
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.x = self.x.contiguous(memory_format=torch.channels_last)
        if workload.frozen:  # as fastai freezes: the body, without its BatchNorm layers
            for layer in self.model.get_submodule("0").modules():
                if isinstance(layer, nn.Conv2d):
                    layer.requires_grad_(False)
        if callable(reset := getattr(self.model, "reset", None)):
            reset()
        self.model.train(self.training)
        self.opt = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(DEVICE.type, enabled=precision == "fp16")
        self.forward: Callable = self.model
        if way == "compiled":
            self.forward = torch.compile(self.model, mode="reduce-overhead")
        elif way == "graphs":
            with searching(), self.autocast(cache_enabled=False):
                self.forward = torch.cuda.make_graphed_callables(self.model, (self.x,), allow_unused_input=True)
        with searching():
            for _ in range(1 if way == "eager" else 3):
                self.step()

    def autocast(self, **arguments: Any) -> AbstractContextManager:
        is_on = self.precision != "fp32"
        return torch.autocast(DEVICE.type, DTYPES[self.precision], **arguments) if is_on else nullcontext()

    def step(self) -> None:
        with self.autocast(), torch.set_grad_enabled(self.training):
            output = self.forward(self.x)
            if isinstance(output, tuple):
                loss = F.cross_entropy(output[0].flatten(0, 1), self.y.flatten())
            else:
                loss = F.cross_entropy(output, self.y)
        if self.training:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.opt)
            self.scaler.update()
            self.opt.zero_grad()

    def __call__(self, steps: int) -> float:
        "Seconds for one step, over `steps` of them"
        with searching():
            self.step()  # untimed, as in the Learners
            start = now(DEVICE)
            for _ in range(steps):
                self.step()
            return (now(DEVICE) - start) / steps
