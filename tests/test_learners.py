"fastai's applications, each against the fp32 run of the same thing"

from functools import partial

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from fastai.callback.core import Callback
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.transforms import IndexSplitter
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import AWD_LSTM, LMDataLoader, awd_lstm_lm_config, language_model_learner
from fastai.torch_core import set_seed
from fastai.vision.all import ImageBlock, MaskBlock, cnn_learner, unet_learner, vision_learner
from fastai.vision.gan import GANLearner, basic_critic, basic_generator, generate_noise
from torch import nn
from torchvision.models.resnet import BasicBlock

from fastai_mpt.core.layers import has_matrix
from fastai_mpt.core.tensors import floats_in
from fastai_mpt.options import DTYPES
from support import NATIVE, assert_at_rest, described_as, silent, toy

PICTURES = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 3), dtype=np.uint8)


def picture(index):
    return PICTURES[index]


def parity(index):
    return index % 2


def pictures(device, target=CategoryBlock, get_y=parity):
    block = DataBlock((ImageBlock, target), get_x=picture, get_y=get_y, splitter=IndexSplitter(range(8)))
    return block.dataloaders(list(range(24)), bs=8, num_workers=0, device=device)


def small_resnet(pretrained=False, **kwargs):
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1)
    return nn.Sequential(*stem, BasicBlock(16, 16), nn.AdaptiveAvgPool2d(1))


def vision(device, factory=vision_learner):
    return factory(pictures(device), small_resnet, pretrained=False, ps=0.0, lin_ftrs=[16], metrics=accuracy)


def unet(device):
    dls = pictures(device, MaskBlock(["dark", "light"]), lambda i: (PICTURES[i, ..., 0] > 127).astype(np.uint8))
    return unet_learner(dls, small_resnet, pretrained=False)


def frame():
    rng = np.random.default_rng(0)
    user, item, amount = rng.integers(0, 5, 80), rng.integers(0, 7, 80), rng.normal(size=80)
    return pd.DataFrame({"user": user, "item": item, "rating": amount + user / 2, "amount": amount})


def tabular(device):
    dls = TabularDataLoaders.from_df(
        frame(), ".", [Categorify, Normalize], ["user"], ["amount"], "rating", bs=16, device=device
    )
    return tabular_learner(dls, [32, 16])


def collab(device):
    return collab_learner(CollabDataLoaders.from_df(frame(), bs=16, seed=0, device=device), use_nn=True, layers=[16])


def text(device):
    dls = toy(device).dls
    dls.loaders = [LMDataLoader([torch.arange(n) % 24], bs=4, seq_len=6, device=device) for n in (100, 50)]
    dls.vocab = [str(word) for word in range(24)]
    config = awd_lstm_lm_config | {"emb_sz": 16, "n_hid": 24, "n_layers": 2}
    return language_model_learner(dls, AWD_LSTM, config, 1e-9, pretrained=False)


def flat_cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def gan(device):
    block = DataBlock(
        (TransformBlock, ImageBlock), get_x=partial(generate_noise, size=8), get_y=picture, splitter=IndexSplitter([])
    )
    dls = block.dataloaders(list(range(24)), bs=4, num_workers=0, device=device)
    networks = basic_generator(16, 3, in_sz=8, n_features=4), basic_critic(16, 3, n_features=4)
    learn = GANLearner.wgan(dls, *networks, clip=0.1)
    learn.recorder.train_metrics, learn.recorder.valid_metrics = True, False
    return learn


def from_timm(device):
    model = timm.models.VisionTransformer(16, 4, num_classes=2, embed_dim=16, depth=2, num_heads=2)
    return Learner(pictures(device), model)


class Logits(Callback):
    def after_pred(self):
        assert isinstance(self.pred, transformers.utils.ModelOutput) and self.pred.past_key_values is not None
        self.learn.pred = self.pred.logits


def hugging_face(device):
    def model():
        sizes = {"vocab_size": 30, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))

    tokens = (torch.arange(32)[:, None] + torch.arange(9)) % 30
    data = tokens[:, :-1], tokens[:, 1:]
    return toy(device, model, data, data, loss_func=flat_cross_entropy, cbs=Logits())


APPLICATIONS = [vision, unet, tabular, collab, text, gan, from_timm, hugging_face]


def build(application, device):
    set_seed(0)
    return silent(application(device))


def saved_types(output):
    "The type of `output`, and the one that it has just been upcast from"
    return {
        output.dtype,
        *(node._input_metadata[0].dtype for node, _ in getattr(output.grad_fn, "next_functions", ()) if node),
    }


@pytest.mark.parametrize("application", APPLICATIONS)
def test_training_agrees_with_fp32(device, mode, application):
    exact = build(application, device)
    exact.fit(2, 1e-3)
    learn, seen = build(application, device).to_mpt(**mode), set()
    for layer in filter(has_matrix, learn.model.modules()):
        layer.register_forward_hook(lambda m, i, output: seen.update(saved_types(floats_in(output)[0])))
    learn.fit(2, 1e-3)
    assert DTYPES[mode["precision"]] in seen and learn.mpt.n_skipped == 0
    assert learn.mpt.plan.error is not None
    torch.testing.assert_close(*(torch.tensor(run.recorder.losses) for run in (learn, exact)), rtol=0.05, atol=0.03)
    assert_at_rest(learn)
    learn.to_fp32().fit(1, 1e-3)


@pytest.mark.parametrize("application", APPLICATIONS)
def test_every_analysis_runs_before_and_after_a_fit(device, application):
    learn = build(application, device)
    assert learn.check_numerics().layers and learn.bs_find(max_bs=8).largest == 8
    learn.to_mpt().fit(1)
    assert learn.mpt_report().achieved_flops > 0 and learn.check_shapes().rules
    described_as(NATIVE)  # without fp16, whose emulated convolutions are slow
    assert learn.mpt_compare(rounds=1).setups[2].output_error > 0
    assert_at_rest(learn)


@pytest.mark.filterwarnings("ignore:.*cnn_learner")
def test_the_vision_workflow(device, mode):
    def run(convert):
        learn = convert(build(partial(vision, factory=cnn_learner), device))
        summary = learn.summary().partition("Callbacks")[0].partition("Optimizer")[0]
        learn.lr_find(num_it=6, end_lr=0.01, show_plot=False, suggest_funcs=None)
        learn.fine_tune(2, 1e-3, cbs=[MixUp(), EarlyStoppingCallback(patience=5), ReduceLROnPlateau()])
        learn.fit(1, 1e-4, cbs=(stats := ActivationStats()))
        losses = ClassificationInterpretation.from_learner(learn).losses
        outputs = learn.get_preds()[0], learn.tta(n=1)[0], learn.predict(0)[2], losses
        return learn, summary, len(stats.stats), [output.as_subclass(torch.Tensor) for output in outputs]

    (learn, *low, outputs), (_, *exact, expected) = run(lambda learn: learn.to_mpt(**mode)), run(lambda learn: learn)
    assert low == exact and learn.mpt.precision == mode["precision"]
    torch.testing.assert_close(outputs, expected, rtol=0.1, atol=0.05)
    assert not torch.equal(outputs[0], expected[0])
    learn.export()
    torch.testing.assert_close(load_learner("export.pkl").predict(0)[2], outputs[2], rtol=0, atol=0.02)
