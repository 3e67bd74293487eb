"Training from a recording gives what training in Python gives"

import copy
import gc
import pickle
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.rnn import rnn_cbs
from fastai.callback.training import GradientAccumulation
from fastai.layers import PartialLambda
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from fastai.text.models import AWD_LSTM, awd_lstm_lm_config
from fastai.text.models.core import get_language_model
from fastai.torch_core import params
from fastai.vision.models.unet import DynamicUnet
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastai_mpt.core.scopes import collection_paused
from fastai_mpt.speed.graph_recording import Recording
from support import (
    At,
    assert_at_rest,
    assert_same,
    convnet,
    flat_weights,
    images,
    mlp,
    replays,
    rows,
    toy,
    unnoticed,
)

BATCHES = 16
ROWS = 8 * BATCHES
REPLAYED = BATCHES - 2  # the first batch is compared with fp32, and a shape is recorded when it comes back


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def both(make, train=lambda learn: learn.fit(1), tolerance=1e-6, precision="fp32", **arguments):
    "Train with and without the graph, compare, and return the Learner that had it"
    learners = []
    for kernels in (["cuda_graph"], []):
        learners.append(make().to_mpt(precision, kernels=kernels, **arguments))
        train(learners[-1])
    assert_same(*learners, tolerance)
    assert_same(*(torch.tensor(learn.recorder.values) for learn in learners), tolerance)
    assert_at_rest(learners[0])
    return learners[0]


def noisy():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.3))


@pytest.mark.parametrize("model, data", [(noisy, rows), (convnet, images)])
def test_weights_statistics_and_dropout_are_those_of_python(gpu, mode, model, data):
    def make():
        return toy(gpu, model, data(ROWS + 4), data(ROWS))

    learn = both(make, lambda learn: learn.fit(2), **mode)
    assert (replays(learn).calls, replays(learn).replayed) == (BATCHES + 1, BATCHES)
    exact = make()
    exact.fit(2)
    assert not torch.allclose(flat_weights(learn), flat_weights(exact), atol=1e-5)  # so 16 bits ran


def test_validation_is_replayed_and_its_predictions_are_kept(gpu):
    learn, kept, replayed = toy(gpu, valid=rows(ROWS)).to_mpt("bf16", kernels="cuda_graph"), [], []
    learn.model.register_forward_hook(lambda model, inputs, output: kept.append(output))
    learn.model.register_forward_hook(lambda *_: replayed.append(learn.mpt.speedups.graph.tally.replayed))
    predictions = learn.get_preds()[0]
    assert replayed[-1] == REPLAYED
    assert_same(torch.cat(kept).cpu(), predictions)
    assert_same(predictions, toy(gpu, valid=rows(ROWS)).to_mpt("bf16").get_preds()[0])


def language_model(gpu):
    config = awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 16, "n_layers": 2}
    words = torch.randint(24, (2, ROWS, 5), generator=torch.Generator().manual_seed(0))
    data = (words[0], words[1])
    arguments = {"loss_func": CrossEntropyLossFlat(), "cbs": rnn_cbs(alpha=2, beta=1)}
    return toy(gpu, lambda: get_language_model(AWD_LSTM, 24, config), data, data, **arguments)


def unet(gpu):
    def model():
        stages = [nn.Sequential(nn.Conv2d(n, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()) for n in (3, 8)]
        return DynamicUnet(nn.Sequential(*stages), 3, (8, 8))

    x = rows(ROWS, (3, 8, 8))[0]
    return toy(gpu, model, (x, x.sin()), (x, x.sin()), lr=1e-4)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head, self.hidden = nn.GRU(4, 8, 2, batch_first=True), nn.Linear(8, 1), None
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        output, hidden = self.rnn(x.view(len(x), 2, 4), self.hidden)
        self.hidden, self.level = hidden.detach(), 0.9 * self.level + 0.1 * x.mean()
        return self.head(output[:, -1]) + self.level


def recurrent(gpu):
    return toy(gpu, Recurrent, rows(ROWS))


def weight_normed(gpu):
    return toy(gpu, lambda: mlp(nn.utils.spectral_norm(nn.Linear(16, 16))), rows(ROWS))


@pytest.mark.parametrize("make", [language_model, unet, recurrent, weight_normed])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_state_that_the_forward_pass_replaces_is_carried(gpu, make, precision):
    scale = {"init_scale": 16} if precision == "fp16" else {}
    learn = both(lambda: make(gpu), lambda learn: learn.fit(2), 1e-4, precision, **scale)
    assert replays(learn).replayed >= REPLAYED


def new_data(learn):
    learn.model[0].weight.data = learn.model[0].weight.data * 0.5


CHANGES = {
    "attribute": lambda learn: setattr(learn.model[2], "p", 0.7),
    "mode": lambda learn: learn.model[1].eval(),
    "freezing": lambda learn: learn.model[0].requires_grad_(False),
    "data": new_data,
    "buffer": lambda learn: setattr(learn.model[1], "running_mean", learn.model[1].running_mean + 1),
    "layer": lambda learn: learn.model.__setitem__(3, nn.Sigmoid()),
    "hook": lambda learn: learn.model[0].register_forward_hook(lambda layer, inputs, output: output * 2),
    "loading": lambda learn: learn.save("m") and learn.load("m"),
    "validation": lambda learn: learn.validate(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_batches_takes_effect(gpu, change):
    learn = both(
        lambda: toy(gpu, noisy, rows(ROWS)), lambda learn: learn.fit(1, cbs=At("after_batch", CHANGES[change], 4))
    )
    keeps_the_graph = change in ("loading", "validation")  # they leave every tensor where it was
    assert replays(learn).replayed >= 3 and (replays(learn).replayed == REPLAYED) == keeps_the_graph


def test_a_changed_argument_of_a_partial_takes_effect(gpu):
    def make():
        change = At("after_batch", lambda learn: learn.model[1].func.keywords.update(max=0.1), 4)
        return toy(gpu, lambda: mlp(PartialLambda(torch.clamp, max=1.0)), rows(ROWS), cbs=change)

    assert replays(both(make)).replayed == 7


def test_a_setting_that_keeps_changing_costs_few_recordings(gpu):
    schedule = At("before_batch", lambda learn: setattr(learn.model[2], "p", learn.iter / 100), None)
    learn = both(lambda: toy(gpu, noisy, rows(4 * ROWS)), lambda learn: learn.fit(1, cbs=copy.copy(schedule)))
    assert replays(learn).replayed == 3


def test_a_bad_batch_leaves_no_trace_and_gradients_accumulate(gpu, mode):
    x, y = rows(ROWS)
    x[43, 0] = torch.nan
    with pytest.warns(UserWarning, match="1 of 16 batches were skipped"):
        learn = both(lambda: toy(gpu, noisy, (x, y), cbs=GradientAccumulation(16)), **mode)
    assert replays(learn).replayed == REPLAYED


def test_fine_tuning_and_the_learning_rate_finder(gpu):
    def train(learn):
        learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        learn.fine_tune(1)

    def make():
        return toy(gpu, convnet, images(ROWS), splitter=lambda model: [params(model[:3]), params(model[3:])])

    learn = both(make, train, precision="bf16", keep_fp32="3")
    assert learn.mpt_report().notes["cuda_graph"] == "14 of 15 batches"
    assert_same(pickle.loads(pickle.dumps(learn.model)).state_dict(), learn.model.state_dict())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.used, self.unused = nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, x, *, gain=2):
        x = self.body(x).tanh() * gain
        return {"used": self.used(x), "unused": self.unused(x), "best": x.argmax(1), "name": "two"}


@pytest.mark.parametrize("heads, replayed", [(["used", "unused"], REPLAYED), (["used"], 1)])
def test_an_unused_head_gets_no_gradient_and_so_no_decay(gpu, heads, replayed):
    def loss(output, y):
        return sum((output[head] - y).square().mean() for head in heads)

    learn = both(lambda: toy(gpu, TwoHeads, rows(ROWS), loss_func=loss, wd=0.5))
    assert (learn.model.unused.weight.grad is None) == ("unused" not in heads)
    assert replays(learn).replayed == replayed


def second_call(learn):
    learn.loss_grad = learn.loss_grad + learn.model(learn.xb[0].flip(0)).square().mean()


def penalty(learn):
    gradients = torch.autograd.grad(learn.loss_grad, list(learn.model.parameters()), create_graph=True)
    learn.loss_grad = learn.loss_grad + sum(gradient.square().sum() for gradient in gradients)


def second_backward(learn):
    learn.pred.mean().backward(retain_graph=True)


def peek(learn):
    second_backward(learn)
    with torch.no_grad():
        learn.model(*learn.xb)


@pytest.mark.parametrize("extra, replayed", [(second_call, REPLAYED), (penalty, 4), (second_backward, 4), (peek, 4)])
def test_passes_that_a_graph_cannot_give(gpu, extra, replayed):
    def model():  # whose output depends on a buffer that each call changes
        return mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), nn.BatchNorm1d(16), nn.Dropout(0.3))

    learn = both(lambda: toy(gpu, model, rows(ROWS), cbs=At("after_loss", extra, 5), opt_func=SGD), tolerance=1e-5)
    assert replays(learn).replayed == replayed


def test_a_kept_loss_does_not_keep_its_batch(gpu):
    losses, batches = [], []

    def keep(learn):
        losses.append(learn.loss)
        batches.append(weakref.ref(learn.xb[0].untyped_storage()))

    learn = toy(gpu, data=rows(ROWS), cbs=At("after_batch", keep, None)).to_mpt("fp32", kernels="cuda_graph")
    learn.fit(1)
    assert replays(learn).replayed == REPLAYED and not any(batch() for batch in batches)


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(8, 1)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        self.teacher.weight.lerp_(self.student.weight.detach(), 0.1)
        return self.student(x) + self.teacher(x)


def test_recording_does_not_move_an_averaged_teacher(gpu):
    learn = both(lambda: toy(gpu, Averaged, rows(ROWS)), lambda learn: learn.fit(2))
    assert replays(learn).replayed >= REPLAYED


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layers, self.count, self.seen = kind, noisy(), 0, {"means": []}

    def forward(self, x):
        if self.kind == "waits" and x.mean() > 0:
            x = -x
        elif self.kind == "counts":
            self.count += 1
            x = x + self.count / 100
        elif self.kind == "collects":
            self.seen["means"].append(x.mean())
            x = x + len(self.seen["means"]) / 100
        elif self.kind == "in place":
            x = x.mul_(2)
        elif self.kind == "clamps":
            self.layers[0].weight.data = self.layers[0].weight.data.clamp(-0.3, 0.3)
        elif self.kind == "checkpoints":
            return checkpoint(self.layers, x, use_reentrant=False)
        elif self.kind == "features":
            self.features = self.layers[0](x)
            return self.layers[1:](self.features)
        return self.layers(x)


class Delays(nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        self.first = self.second = self.third = None

    def forward(self, x):
        if self.first is None:
            self.first = self.second = self.third = x
        self.first, self.second, self.third = x, self.first, self.second
        return super().forward(x + self.third)


class Drawing(nn.Linear):
    def forward(self, x):
        return super().forward(x) * random.uniform(0.9, 1.1)


@pytest.mark.parametrize(
    "model, reason",
    [
        (lambda: Odd("waits"), "syncs with the GPU"),
        (lambda: Odd("counts"), "changes 'count' in every pass"),
        (lambda: Odd("collects"), "adds to, or changes, a list"),
        (lambda: Odd("in place"), "changes its input in place"),
        (lambda: Odd("clamps"), "replaces a tensor's `.data`"),
        (lambda: Odd("checkpoints"), "gradient checkpointing"),
        (lambda: Drawing(8, 1), "Drawing.forward uses 'random'"),
    ],
)
def test_what_cannot_be_replayed_runs_in_python_and_says_why_once(gpu, model, reason, capsys):
    learn = both(lambda: toy(gpu, model, rows(ROWS)), lambda learn: learn.fit(2))
    assert replays(learn).replayed == 0 and " ".join(capsys.readouterr().out.split()).count(reason) == 1


def own_loss(pred, target):
    return (pred - target).square().mean()


@pytest.mark.parametrize(
    "model, reason",
    [(Delays, "other attributes"), (lambda: Odd("features"), "an activation that its output depends on")],
)
def test_an_attribute_that_changes_later_or_that_a_loss_could_use_is_not_missed(gpu, model, reason):
    assert reason in replays(both(lambda: toy(gpu, model, rows(ROWS), loss_func=own_loss))).obstacle
    both(lambda: toy(gpu, model, rows(ROWS)))


def test_short_passes_and_devices_without_graphs_run_in_python():
    assert "fewer than 16" in replays(both(toy)).obstacle
    assert "no CUDA device" in replays(both(lambda: toy(data=rows(ROWS)))).obstacle


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_no_recording_outlives_its_fit(gpu, error):
    learn, recordings = language_model(gpu).to_mpt("fp32", kernels="cuda_graph"), []

    def remember(callback):
        if callback.training and callback.iter == 3:
            recordings.append(weakref.ref(*callback.learn.mpt.running.computation.replay.recordings.values()))
            if error:
                raise error

    with pytest.raises(error) if error else nullcontext():
        learn.fit(1, cbs=Callback(before_step=remember))
    gc.collect()
    assert recordings[0]() is None
    assert_at_rest(learn)


@pytest.fixture
def recordings(monkeypatch):
    "Weak references to those that are made"
    made, real = [], Recording.__init__
    monkeypatch.setattr(Recording, "__init__", lambda self, *args: real(self, *args) or made.append(weakref.ref(self)))
    return made


@pytest.mark.parametrize("make", [lambda gpu: toy(gpu, convnet, images(ROWS)), recurrent, weight_normed])
def test_one_recording_serves_every_epoch(gpu, mode, recordings, make):
    learn = both(lambda: make(gpu), lambda learn: learn.fit(3), **mode)
    assert len(recordings) == 1 and replays(learn).replayed >= REPLAYED


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[2], "p", model[2].p / 2),
        lambda model: setattr(model[0].weight, "data", model[0].weight.data / 2),
        lambda model: model[0].bias.requires_grad_(not model[0].bias.requires_grad),
        lambda model: model.__setitem__(3, nn.Sigmoid()),
    ],
)
def test_a_change_between_epochs_is_recorded_anew(gpu, recordings, change):
    def train(learn):
        learn.fit(3, cbs=At("after_epoch", lambda learn: change(learn.model), None))

    both(lambda: toy(gpu, noisy, rows(ROWS)), train)
    assert len(recordings) == 3


def test_a_recording_gives_way_to_a_validation_that_needs_its_memory(gpu, recordings):
    def short_of_memory(module, inputs):
        gc.collect()
        if not module.training and recordings[-1]() is not None:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def validating(learn):
        learn.hook = learn.model[0].register_forward_pre_hook(unnoticed(short_of_memory))

    learn = toy(gpu, noisy, rows(ROWS)).to_mpt("fp32", kernels="cuda_graph")
    learn.fit(2, cbs=Callback(before_validate=validating, after_validate=lambda cb: cb.hook.remove()))
    assert (
        len(recordings) == 1
        and "out of memory" in replays(learn).obstacle
        and learn.mpt.prediction_plan == learn.mpt.plan
    )


@pytest.mark.parametrize("validated, made", [(16, 1), (ROWS, 2)])
def test_recordings_are_freed_without_a_collection(gpu, recordings, validated, made):
    def count(learn):
        counts.append(sum(recording() is not None for recording in recordings))

    learn, counts = toy(gpu, noisy, rows(ROWS), rows(validated)).to_mpt("fp32", kernels="cuda_graph"), []
    with collection_paused():
        learn.fit(3, cbs=Callback(after_batch=count))
        count(learn)
    assert (len(recordings), max(counts), counts[-1]) == (made, made, 0)


def test_a_recording_is_not_kept_without_room(gpu, recordings, monkeypatch):
    monkeypatch.setattr(
        "fastai_mpt.speed.graph.has_room_for_graphs", lambda device: not recordings or recordings[-1]() is None
    )
    toy(gpu, noisy, rows(ROWS)).to_mpt("fp32", kernels="cuda_graph").fit(2)
    assert len(recordings) == 2


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:torch.compile failed")
@pytest.mark.real_gpu
def test_a_compiled_model_is_replayed_too():
    with torch._dynamo.config.patch(error_on_recompile=True):
        learn = both(lambda: toy("cuda", convnet, images(ROWS)), lambda learn: learn.fit(2), 1e-2, "bf16", compile=True)
    assert replays(learn).replayed == REPLAYED and learn.mpt.speedups.compiler.function is not None


@pytest.mark.cuda
def test_a_gpu_without_room_runs_in_python(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (-1, 0))
    assert "free on the GPU" in replays(both(lambda: toy("cuda", noisy, rows(ROWS)))).obstacle


class BreaksOff(nn.Sequential):
    def forward(self, x):
        torch.cuda.current_stream().query()  # torch gives no warning of this one
        return super().forward(x)


@pytest.mark.cuda
def test_training_goes_on_after_cuda_has_broken_a_recording_off():
    assert "syncs with the GPU" in replays(both(lambda: toy("cuda", lambda: BreaksOff(*noisy()), rows(ROWS)))).obstacle
    torch.cuda.empty_cache()
    assert replays(both(lambda: toy("cuda", noisy, rows(ROWS)))).replayed == REPLAYED
