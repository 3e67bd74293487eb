"The peak of a whole fit's tensors, and its growth with the batch: python -m benchmarks.memory"

import argparse
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import timm
import torch
import transformers
from fastai.callback.progress import ProgressCallback
from fastai.vision.learner import create_body
from fastai.vision.models.unet import DynamicUnet, UnetBlock
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet, resnet18
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from benchmarks import workloads
from benchmarks.common import ProductsThroughFp32, in_new_process, print_row
from benchmarks.contenders import PlainAutocast
from benchmarks.workloads import DEVICE, Workload
from fastai_mpt.ask.measure import NewTensors
from fastai_mpt.core.device import Peak
from fastai_mpt.core.hardware import describe
from fastai_mpt.core.tensors import storage_bytes
from fastai_mpt.options import DTYPES


class SmallGpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_embd=128, n_layer=4, n_head=4, use_cache=False)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.inner(tokens).logits


class PaddedGpt2(nn.Module):
    "As people bring it: the default configuration, an attention mask, and the model's own loss"

    def __init__(self) -> None:
        super().__init__()
        config = transformers.GPT2Config(vocab_size=500, n_embd=64, n_layer=6, n_head=4, n_positions=256)
        self.inner = transformers.GPT2LMHeadModel(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        lengths = torch.linspace(tokens.shape[1], tokens.shape[1] // 2, len(tokens), device=tokens.device)
        mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        return self.inner(tokens, attention_mask=mask, labels=tokens.masked_fill(~mask, -100)).loss


def unet() -> nn.Module:
    return DynamicUnet(create_body(resnet18(), pretrained=False), 10, (64, 64))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("resnet50", workloads.resnet, (3, 160, 160)),
        Workload("resnet50-frozen", workloads.resnet, (3, 160, 160), frozen=True),
        Workload(
            "vit_small",
            partial(timm.create_model, "vit_small_patch16_224", num_classes=10, img_size=160),
            (3, 160, 160),
        ),
        Workload("gpt2", SmallGpt2, (64,), vocabulary=50257, recurrent=False),
        Workload("gpt2-padded", PaddedGpt2, (256,), vocabulary=500, recurrent=False),
        Workload("unet", unet, (3, 64, 64), per_pixel=True),
    )
}
BLOCKS = (resnet.Bottleneck, resnet.BasicBlock, timm.models.vision_transformer.Block, GPT2Block, UnetBlock)


def by_hand(learn: Any, precision: str, checkpointed: bool = False) -> None:
    learn.add_cb(PlainAutocast(DTYPES[precision]))
    if checkpointed and isinstance(learn.model, PaddedGpt2):
        return learn.model.inner.gradient_checkpointing_enable()
    for block in learn.model.modules():
        if checkpointed and isinstance(block, BLOCKS):
            vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)


CONTENDERS: dict[str, Callable] = {
    "fp32": lambda learn, precision: None,
    "plain autocast": by_hand,
    "checkpointed by hand": partial(by_hand, checkpointed=True),
    "to_mpt": lambda learn, precision, **more: learn.to_mpt(precision, verbose=False, **more),
    "least": lambda learn, precision: learn.to_mpt(precision, verbose=False, memory="least"),
}


def peak_of_fit(name: str, batch: int, contender: str, precision: str, more: dict[str, Any]) -> int:
    "Two training batches, so that the second has the optimizer's state, and one of validation"
    warnings.filterwarnings("ignore", ".* is emulated on")
    transformers.logging.set_verbosity_error()
    workload = WORKLOADS[name]
    learn = replace(workload, input_shape=(batch, *workload.input_shape)).learner(batches=(2, 1))
    learn.remove_cb(ProgressCallback).logger = lambda row: None
    if isinstance(learn.model, PaddedGpt2):
        learn.loss_func = lambda loss, tokens: loss
    CONTENDERS[contender](learn, precision, **more)
    if DEVICE.type != "cpu":
        peak = Peak(DEVICE)
        learn.fit(1)
        return peak.read() or 0
    with nullcontext() if precision in describe(DEVICE).native else ProductsThroughFp32(), NewTensors() as counter:
        learn.fit(1)
    return counter.peak + storage_bytes((list(learn.model.state_dict().values()), learn.dls.train.dataset))


def peaks_of(name: str, size: int, precision: str) -> dict[str, str]:
    peaks = {each: in_new_process(peak_of_fit, name, size, each, precision, {}) for each in CONTENDERS}
    stock = peaks.pop("fp32")
    return {"model": name, "fp32 MB": f"{stock / 1e6:.0f}"} | {each: f"{peaks[each] / stock:.2f}" for each in peaks}


def growth_of(name: str, batch: int, precision: str) -> dict[str, str]:
    sizes = batch // 2, batch
    peaks = {
        each: [in_new_process(peak_of_fit, name, size, each, precision, {}) for size in sizes] for each in CONTENDERS
    }
    (small, large), row = peaks.pop("fp32"), {"model": name}
    row["fp32 MB, a sample / in all"] = f"{(large - small) / (sizes[1] - sizes[0]) / 1e6:.1f} / {large / 1e6:.0f}"
    row |= {each: f"{(high - low) / (large - small):.2f} / {high / large:.2f}" for each, (low, high) in peaks.items()}
    # With every saving, a small batch's activations never rise above the weights and the optimizer's state.
    low, high = (in_new_process(peak_of_fit, name, 3 * size, "least", precision, {}) for size in sizes)
    row["least"] = f"{(high - low) / 3 / (large - small):.2f} / {peaks['least'][1] / large:.2f}"
    halved = in_new_process(peak_of_fit, name, sizes[1], "to_mpt", precision, {"memory": large // 2})
    return row | {"a ceiling of 0.50": f"{halved / large:.2f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", default=list(WORKLOADS), help=f"any of {list(WORKLOADS)}")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--growth", action="store_true", help="also from half that batch, and under a ceiling")
    parser.add_argument("--precision", default=describe(DEVICE).candidate or "bf16", choices=["fp16", "bf16"])
    args = parser.parse_args()
    if unknown := [name for name in args.which if name not in WORKLOADS]:
        parser.error(f"{unknown[0]!r} is not a model. Use any of {list(WORKLOADS)}.")
    figures = f"the growth from a batch of {args.batch // 2} / the peak" if args.growth else "the peak"
    print(f"{args.precision} over fp32: {figures} at a batch of {args.batch}\n")
    for name in args.which:
        print_row((growth_of if args.growth else peaks_of)(name, args.batch, args.precision), name == args.which[0])


if __name__ == "__main__":
    main()
