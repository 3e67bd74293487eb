"The models and batches that the benchmark trains"

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import timm
import torch
from fastai.callback.rnn import rnn_cbs
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.layers import LinBnDrop, SimpleCNN
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.text.models import AWD_LSTM
from fastai.text.models.core import get_language_model
from fastai.torch_core import default_device, params
from fastai.vision.learner import create_body, create_vision_model
from fastai.vision.models.unet import DynamicUnet
from torch import Tensor, nn
from torchvision.models import resnet18, resnet50

DEVICE = default_device()
ON_GPU = DEVICE.type != "cpu"


@dataclass
class Workload:
    "A model and one batch, which stays on the device so that loading is not measured"

    name: str
    model: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    vocabulary: int = 0  # for a language model
    per_pixel: bool = False
    frozen: bool = False
    training: bool = True
    recurrent: bool = True  # if it is a language model

    def build(self) -> tuple[nn.Module, Tensor, Tensor]:
        "The same model and batch on every call"
        torch.manual_seed(0)
        if self.vocabulary:
            x, y = torch.randint(self.vocabulary, (2, *self.input_shape))
        else:
            x = torch.randn(self.input_shape)
            y = torch.randint(10, x[:, 0].shape if self.per_pixel else (len(x),))
        return self.model().to(DEVICE), x.to(DEVICE), y.to(DEVICE)

    def learner(self, batches: tuple[int, int] = (1, 0)) -> Learner:
        "A stock Learner, with fastai's default callbacks, and so many `batches` to train and to validate on"
        model, x, y = self.build()
        loaders = (DataLoader([(x, y)] * count, bs=None) for count in batches)
        options: dict[str, Any] = {"cbs": rnn_cbs()} if self.vocabulary and self.recurrent else {}
        if self.frozen:
            options["splitter"] = lambda model: [params(part) for part in model]
        loss = CrossEntropyLossFlat(axis=1 if self.per_pixel else -1)
        learn = Learner(DataLoaders(*loaders, device=DEVICE), model, loss, lr=1e-4, **options)
        if self.frozen:
            learn.freeze()
        return learn


def images(batch: int, size: int, gpu_batch: int = 64) -> tuple[int, ...]:
    return (gpu_batch, 3, 224, 224) if ON_GPU else (batch, 3, size, size)


def filling(megabytes_a_sample: int) -> int:
    "A batch that fills the GPU: the largest power of two, up to 256, that takes two thirds of it in fp32 or less"
    room = torch.cuda.get_device_properties(DEVICE).total_memory / 1.5e6 if DEVICE.type == "cuda" else 1e4
    return min(256, 2 ** int(math.log2(room / megabytes_a_sample)))


def from_timm(name: str, shape: tuple[int, ...], sized: bool = False) -> Workload:
    size: dict[str, Any] = {"img_size": shape[-1]} if sized else {}
    return Workload(name, partial(timm.create_model, name, num_classes=10, **size), shape)


def mlp() -> nn.Module:
    hidden = LinBnDrop(512, 2048, act=nn.ReLU()), LinBnDrop(2048, 2048, act=nn.ReLU())
    return nn.Sequential(*hidden, LinBnDrop(2048, 10))


def small_mlp(width: int) -> nn.Module:
    return nn.Sequential(*(LinBnDrop(width, width, act=nn.ReLU()) for _ in range(2)), LinBnDrop(width, 10))


def unet() -> nn.Module:
    return DynamicUnet(create_body(resnet18(), pretrained=False), 10, images(4, 64)[2:])


resnet = partial(create_vision_model, resnet50, 10, pretrained=False)

GROUPS = {
    "main": [
        Workload("resnet50", resnet, images(16, 128, 32)),
        from_timm("vit_small_patch16_224", images(32, 96, 32), sized=True),
        Workload("mlp", mlp, (8192 if ON_GPU else 512, 512)),
        from_timm("mobilenetv3_large_100", images(32, 96)),
        Workload("awd_lstm", partial(get_language_model, AWD_LSTM, 5001), (128, 72) if ON_GPU else (16, 36), 5001),
    ],
    "full": [
        Workload("resnet50-full", resnet, images(16, 128, filling(96))),
        replace(from_timm("vit_small_patch16_224", images(32, 96, filling(128)), sized=True), name="vit_small-full"),
    ],
    "small": [Workload("simple_cnn", partial(SimpleCNN, (3, 16, 16, 10)), (64, 3, 28, 28))],
    "threshold": [  # around the size at which 16 bits begin to pay
        *(Workload(f"mlp-{n}", partial(small_mlp, n), (batch, n)) for n, batch in ((256, 64), (384, 256), (512, 512))),
        *(Workload(f"cnn-{n}", partial(SimpleCNN, (3, n, n, 10)), (64, 3, 28, 28)) for n in (16, 32, 64)),
    ],
    "modes": [
        Workload("resnet50, frozen", resnet, images(16, 128, 32), frozen=True),
        Workload("resnet50, inference", resnet, images(16, 128, 32), training=False),
    ],
    "untuned": [
        from_timm("densenet121", images(8, 96, 16)),
        from_timm("efficientnet_b0", images(16, 96, 32)),
        from_timm("convnext_atto", images(16, 96)),
        from_timm("poolformer_s12", images(8, 96, 32)),
        from_timm("xcit_nano_12_p16_224", images(16, 96, 32)),
        Workload("unet_resnet18", unet, images(4, 64, 8), per_pixel=True),
    ],
}

AT_FULL_SIZE = {  # what `gpu_check` trains
    "resnet18": Workload(
        "resnet18",
        partial(create_vision_model, resnet18, 10, pretrained=False),
        (64, 3, 128, 128) if ON_GPU else (2, 3, 32, 32),
    ),
    "resnet50": Workload("resnet50", resnet, images(2, 32, 48)),
    "vit": from_timm("vit_small_patch16_224", images(2, 32, 48), sized=True),
    "unet": Workload("unet", unet, images(2, 64, 8), per_pixel=True),
    "lstm": Workload("lstm", partial(get_language_model, AWD_LSTM, 5001), (64, 72) if ON_GPU else (2, 4), 5001),
}
