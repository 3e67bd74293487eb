"Saving memory changes no result, and running out of it ends no fit"

import gc
import random
import warnings
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.layers import Lambda, PoolFlatten, ResBlock
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import mae
from fastai.optimizer import SGD, Adam, OptimWrapper
from fastai.vision.models.unet import DynamicUnet
from torch import nn

from fastai_mpt.ask.measure import NewTensors
from support import At, assert_at_rest, assert_same, fit_in_16_bits, flat_weights, mlp, pinned, raising, rows, toy

pytestmark = pytest.mark.filterwarnings("error:to_mpt. no block")


def peak(learn, epochs=1):
    with NewTensors() as counter:
        learn.fit(epochs)
    return counter.peak


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 100)


def effectful():
    def block():
        dense = nn.utils.spectral_norm(nn.Linear(32, 32))
        return nn.Sequential(
            nn.LeakyReLU(0.5, inplace=True), dense, nn.BatchNorm1d(32), nn.Dropout(0.2), Counts(), nn.GELU()
        )

    return toy(
        model=lambda: nn.Sequential(nn.Linear(8, 32), *(block() for _ in range(6)), nn.Linear(32, 1)),
        data=rows(1024),
        bs=512,
    )


def resnet(frozen=False):
    def model():
        body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *(ResBlock(1, 8, 8) for _ in range(6)))
        for layer in body.modules():
            if isinstance(layer, nn.Conv2d):
                layer.requires_grad_(not frozen)
        return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1))

    return toy(model=model, data=rows(64, (3, 12, 12)), bs=32)


def unet():
    def model():
        stages = [
            nn.Sequential(nn.Conv2d(n, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), ResBlock(1, 8, 8)) for n in (3, 8, 8)
        ]
        return DynamicUnet(nn.Sequential(*stages), 3, (16, 16))

    x = rows(32, (3, 16, 16))[0]
    return toy(model=model, data=(x, x.sin()), valid=(x[:8], x[:8].sin()), bs=16, lr=1e-4)


class Logits(Callback):
    def after_pred(self):
        self.learn.pred = self.pred.logits


def gpt2(words=3000):
    config = transformers.GPT2Config(vocab_size=words, n_positions=16, n_embd=16, n_layer=3, n_head=2)
    tokens = (torch.arange(64)[:, None] * 7 + torch.arange(17)) % words
    data = tokens[:, :-1], tokens[:, 1:]
    return toy(
        "cpu",
        lambda: transformers.GPT2LMHeadModel(config),
        data,
        data,
        32,
        loss_func=CrossEntropyLossFlat(),
        cbs=Logits(),
        opt_func=SGD,
    )


@pytest.mark.parametrize(
    "arguments", [{"precision": "fp32"}, {"precision": "bf16"}, {"precision": "bf16", "master_weights": True}]
)
@pytest.mark.parametrize(
    "make, share",
    [(effectful, 0.75), (resnet, 0.6), (lambda: resnet(True), 0.6), (unet, 0.98), (lambda: gpt2(40), 0.75)],
)
def test_least_takes_less_and_changes_nothing(make, share, arguments):
    learners, peaks = [], []
    for memory in ("least", "auto"):
        learners.append(make().to_mpt(**arguments, memory=memory))
        peaks.append(peak(learners[-1], 2))
    assert_same(*learners, 1e-5)
    assert peaks[0] < share * peaks[1] and learners[0].mpt.plan.memory.blocks
    assert learners[0].mpt.precision == arguments["precision"]
    assert_at_rest(learners[0])


@pytest.mark.parametrize("action", ["watches", "replaces", "overwrites", "draws"])
def test_a_hook_inside_a_block_runs_once_and_its_change_holds(action):
    def run(memory):
        learn, calls = effectful().to_mpt("fp32", memory=memory), []

        def hook(layer, inputs, output):
            calls.append(output.std())
            if action == "overwrites":
                output[:, :5] = 0
            return {"replaces": lambda: output.tanh(), "draws": lambda: output + torch.rand(())}.get(
                action, lambda: None
            )()

        learn.model[2][1].register_forward_hook(hook)
        learn.fit(1)
        return learn, len(calls)

    (ours, calls), (plain, expected) = run("least"), run("auto")
    assert_same(ours, plain, 1e-5)
    assert calls == expected and ours.mpt.plan.memory.blocks


@pytest.mark.parametrize("precision, share", [("fp32", 0.65), ("bf16", 0.5)])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "ignore_index": 7, "weight": torch.rand(3000)}])
def test_logits_are_not_held_three_times(precision, share, options):
    learners, peaks = [], []
    for memory in ("least", "auto"):
        learners.append(learn := gpt2().to_mpt(precision, memory=memory))
        learn.loss_func = CrossEntropyLossFlat(**options)
        peaks.append(peak(learn))
    assert_same(*learners, 1e-5)
    assert_same(*(torch.tensor(learn.recorder.values) for learn in learners), 1e-5)
    assert peaks[0] < share * peaks[1]


def penalty(learn):
    gradients = torch.autograd.grad(learn.loss_grad, learn.model[0].weight, create_graph=True)
    learn.loss_grad = learn.loss_grad + 100 * gradients[0].square().sum()


MEDDLING = {
    "penalty": ("after_loss", penalty),
    "gradient of pred": (
        "after_loss",
        lambda learn: torch.autograd.grad(learn.loss_grad, learn.pred, retain_graph=True),
    ),
    "hook on pred": ("before_backward", lambda learn: learn.pred.register_hook(lambda gradient: 2 * gradient)),
    "freezing": ("after_pred", lambda learn: learn.model[2].requires_grad_(False)),
}


@pytest.mark.parametrize("meddling", MEDDLING)
def test_callbacks_that_meddle_with_the_backward_pass_get_the_same_result(meddling):
    def run(memory):
        def model():
            hidden = (layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU()))
            return nn.Sequential(nn.Linear(8, 64), nn.GELU(), *hidden, nn.Linear(64, 8192))

        data = rows(8)[0], torch.arange(8)
        learn = toy("cpu", model, data, data, loss_func=CrossEntropyLossFlat(), opt_func=SGD, lr=1).to_mpt(
            "bf16", memory=memory
        )
        return fit_in_16_bits(learn, 1, cbs=At(*MEDDLING[meddling], 0))

    assert_same(least := run("least"), run("auto"), 1e-5)
    assert least.mpt.plan.memory.lean_logits


def test_a_ceiling_takes_only_what_it_needs():
    most = peak(resnet().to_mpt("fp32"))
    counts = []
    for share in (2, 0.75, 0.5):
        learn = resnet().to_mpt("fp32", memory=f"{share * most / 1e6:.3f} mb")
        assert peak(learn) < 1.1 * share * most
        counts.append(learn.mpt.plan.memory.blocks)
    assert 0 == counts[0] < counts[1] < counts[2]
    with pytest.warns(UserWarning, match=r"memory=1.0 kB cannot be met. The least is about \d"):
        resnet().to_mpt("fp32", memory=1000).fit(1)
    with pytest.raises(ValueError, match="memory='lots' is not a size. Use 'auto', 'least'"):
        toy().to_mpt(memory="lots")


def test_a_ceiling_uses_parts_where_they_are_exact():
    def make():
        return toy(
            model=lambda: nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 1)),
            data=rows(512),
            bs=512,
            opt_func=SGD,
        )

    most = peak(whole := make().to_mpt("fp32"))
    assert peak(learn := make().to_mpt("fp32", memory=most / 4)) < most / 4 and learn.mpt.plan.part_size
    assert_same(learn, whole, 1e-6)


class Exponential(torch.autograd.Function):
    "Computed without gradients, as an extension's kernel is, so its result has to be kept"

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := (x / 8).exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 8


def recurrent():
    return nn.Sequential(nn.LSTM(8, 64, 2, batch_first=True), Lambda(lambda out: out[0][:, -1]), nn.Linear(64, 1))


def hand_written():
    layers = [Lambda(Exponential.apply) for _ in range(40)]
    return nn.Sequential(nn.Linear(8, 64), *layers, Lambda(lambda x: x.mean(1)), nn.Linear(64, 1))


def on_sequences(model, **arguments):
    return toy(model=model, data=rows(64, (50, 8)), bs=32, opt_func=SGD).to_mpt("fp32", **arguments)


def test_a_ceiling_foresees_the_reserve_of_an_rnn():
    most = peak(whole := on_sequences(recurrent))
    assert peak(learn := on_sequences(recurrent, memory=most / 2)) < most / 2
    assert_same(learn, whole, 1e-5)


def test_a_ceiling_names_what_cannot_be_recomputed():
    most = peak(whole := on_sequences(hand_written))
    with pytest.warns(UserWarning, match=r"cannot be met.*hand-written functions.* make 16.4 MB of that"):
        (learn := on_sequences(hand_written, memory=most / 2)).fit(1)
    assert learn.mpt.plan.memory.peak == pytest.approx(most, rel=0.1) and not learn.mpt.plan.part_size
    assert_same(learn, whole, 1e-5)


def test_the_check_follows_vast_feature_maps_on_a_few_samples():
    def model():
        wide = nn.Conv2d(8, 128, 1), nn.Tanh(), nn.Softsign(), nn.Tanh()
        return nn.Sequential(nn.Conv2d(3, 8, 1), *wide, PoolFlatten(), nn.Linear(128, 1))

    def make(precision):
        x, y = rows(16, (3, 40, 40))
        x = x + torch.arange(16).view(16, 1, 1, 1) % 2  # or pooling would leave the samples alike
        return toy(model=model, data=(x, y)).to_mpt(precision, memory="least")

    assert peak(learn := make("bf16")) < 0.8 * peak(make("fp32"))
    assert 0 < learn.mpt.plan.error < 0.02


@pytest.mark.parametrize("channels, bs", [(32, 8), (16, 16)])
@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_fault_in_vast_feature_maps_is_found_while_saving(channels, bs, is_faulty):
    def model():
        stem = nn.Conv2d(1, 2 * channels, 1), nn.BatchNorm2d(2 * channels), nn.ReLU(True), nn.Dropout(0.1)
        angles = Lambda(lambda x: (x + 4096 * is_faulty).sin())
        return nn.Sequential(*stem, nn.Conv2d(2 * channels, channels, 1), angles, nn.Conv2d(channels, 1, 1))

    x = rows(2 * bs, (1, 72, 72))[0]
    plans = []
    for memory in ("auto", "least"):
        (learn := toy(model=model, data=(x, x), valid=(x, x), bs=bs).to_mpt("bf16", memory=memory)).fit(1)
        plans.append(learn.mpt.plan)
    assert plans[0].keep_fp32 == plans[1].keep_fp32 and ("5" in plans[1].keep_fp32) == is_faulty


def test_cyclic_garbage_is_still_collected_while_saving():
    alive, counts = weakref.WeakSet(), []

    class Knot:
        pass

    def knotted(x):
        alive.add(knot := Knot())
        knot.itself, knot.padding = knot, [[] for _ in range(2000)]
        counts.append(len(alive))
        return x

    toy(model=lambda: mlp(Lambda(knotted)), data=rows(800)).to_mpt("fp32", memory="least").fit(1)
    assert max(counts) < 30


def test_bs_find_follows_the_savings():
    largest = [
        resnet().to_mpt("fp32", memory=memory).bs_find("6MB", max_bs=999).largest for memory in ("auto", "least")
    ]
    assert largest[1] >= 1.5 * largest[0]


class Tight(nn.Module):
    "Has room for `rows` samples, once `is_on()`, in the forward pass or in the backward pass"

    rows, stage, is_on = 3, "forward", staticmethod(lambda: True)

    def forward(self, x):
        Tight.dtype = x.dtype
        x, error = x * 1, raising(torch.OutOfMemoryError("CUDA out of memory"))
        if len(x) > self.rows and self.is_on():
            error() if self.stage == "forward" else x.requires_grad and x.register_hook(error)
        return x


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("first", [0, 2])
def test_a_batch_that_does_not_fit_runs_in_parts_with_the_same_result(stage, first, mode, monkeypatch):
    def run(room):
        events, sizes = Counter(), set()
        learn = toy(
            model=lambda: mlp(Tight()), metrics=mae, opt_func=SGD, cbs=[GradientAccumulation(16), GradientClip(0.5)]
        )
        learn.loss_func = lambda output, target: sizes.add(len(output)) or (output - target).var()  # couples the rows
        monkeypatch.setattr(Tight, "is_on", staticmethod(lambda: not room and len(learn.mpt.history) >= first))
        counters = [
            Callback(**{event: lambda cb, event=event: events.update([event])})
            for event in ("before_batch", "after_backward", "after_step", "after_batch")
        ]
        learn.to_mpt(**mode).fit(2, cbs=counters)
        assert Tight.dtype == learn.mpt.plan.dtype != torch.float32
        return learn, events

    monkeypatch.setattr(Tight, "stage", stage)
    with pytest.warns(UserWarning, match=r"(?s)ran out of memory.*parts of 2.*memory='least', part_size=2") as caught:
        ours, events = run(room=False)
    whole, expected = run(room=True)
    assert_same(ours, whole, 2e-4)
    assert_same(*(torch.tensor(learn.recorder.values) for learn in (ours, whole)), 2e-3)
    (message,) = (str(w.message) for w in caught if "out of memory" in str(w.message))
    assert events == expected
    monkeypatch.setattr(Tight, "is_on", staticmethod(lambda: True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*out of memory")
        pinned(message, toy(model=lambda: mlp(Tight()))).fit(1)


class Capacity(NewTensors):
    "Runs out of memory above `size`"

    def __init__(self, size):
        super().__init__()
        self.size = size

    def __torch_dispatch__(self, *call):
        before, result = self.live, super().__torch_dispatch__(*call)
        if self.live > max(before, self.size):
            raise torch.OutOfMemoryError("out of memory")
        return result


def test_recomputing_comes_before_parts_and_is_exact_with_batchnorm():
    most = peak(whole := resnet().to_mpt("fp32"))
    learn = resnet().to_mpt("fp32")
    with Capacity(0.7 * most), pytest.warns(UserWarning, match="blocks are recomputed"):
        learn.fit(1)
    assert_same(learn, whole, 1e-6)
    assert not learn.mpt.plan.part_size


def test_validation_alone_may_run_in_parts(monkeypatch):
    learn, whole = (toy(model=lambda: mlp(Tight(), nn.BatchNorm1d(16)), bs=2).to_mpt("fp32") for _ in "ab")
    with pytest.warns(UserWarning, match="parts of 2") as caught:
        learn.fit(2)
    monkeypatch.setattr(Tight, "rows", 99)
    whole.fit(2)
    assert_same(*(torch.tensor(each.recorder.values) for each in (learn, whole)), 1e-6)
    assert len(caught) == 1 and not learn.mpt.plan.part_size


class Remembers(nn.Module):
    def forward(self, x):
        self.hidden = x.detach()
        return x


def test_if_one_sample_does_not_fit_the_error_is_raised_and_nothing_is_lost(monkeypatch):
    learn, clean = (toy(model=lambda: mlp(nn.BatchNorm1d(16), Tight())).to_mpt("bf16") for _ in "ab")
    monkeypatch.setattr(Tight, "rows", 0)
    with pytest.raises(torch.OutOfMemoryError, match="(?s)CUDA out of memory.*does not fit"):
        learn.fit(1)
    monkeypatch.setattr(Tight, "rows", 99)
    assert_same(fit_in_16_bits(learn, 1), fit_in_16_bits(clean, 1))
    assert learn.mpt.plan == clean.mpt.plan


def test_running_out_in_the_optimizers_step_is_raised():
    learn = toy().to_mpt("fp32")
    learn.create_opt()
    learn.opt.step = raising(torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    assert not learn.mpt.history and learn.mpt.plan.memory is None


def deep_on_a_gpu():
    def model():
        blocks = (nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()) for _ in range(12))
        return nn.Sequential(nn.Linear(8, 256), *blocks, nn.Linear(256, 1))

    return toy("cuda", model, rows(2 * 2**14), bs=2**14, opt_func=SGD)


@pytest.mark.cuda
@pytest.mark.parametrize("share, remedy", [(0.6, "memory='least'"), (0.15, "part_size=")])
def test_a_gpu_that_really_runs_out_of_memory(share, remedy):
    roomy, tight = (deep_on_a_gpu().to_mpt("bf16") for _ in "ab")
    fit_in_16_bits(roomy, 1, layer="1.0")
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + share * (roomy.memory_meter.peak - torch.cuda.memory_allocated())
    try:
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
        with pytest.warns(UserWarning, match=remedy):
            tight.fit(1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same(flat_weights(tight), flat_weights(roomy), 1e-3)


@pytest.mark.parametrize(
    "layer, effect",
    [
        (lambda: nn.BatchNorm1d(16), "BatchNorm takes its statistics from each part"),
        (lambda: nn.utils.spectral_norm(nn.Linear(16, 16)), "keeps or updates in `forward` comes from each part"),
        (nn.Dropout, "dropout draws other masks"),
        (lambda: Lambda(lambda x: x.cumsum(0)), "mixes the samples"),
        (lambda: Lambda(lambda x: x + (x.flip(0) - x.flip(0).detach())), "mixes the samples"),  # only its gradients do
    ],
)
def test_where_parts_would_change_the_result_the_error_is_raised_with_the_call_that_accepts_it(
    layer, effect, monkeypatch
):
    monkeypatch.setattr(Tight, "rows", 4)
    with pytest.raises(torch.OutOfMemoryError, match=effect) as caught:
        toy(model=lambda: mlp(Tight(), layer())).to_mpt("fp32").fit(1)
    with pytest.warns(UserWarning, match=effect):
        (learn := pinned(str(caught.value), toy(model=lambda: mlp(Tight(), layer())))).fit(1)
    assert len(learn.recorder.losses) == 4


def test_recurrent_state_is_never_run_in_parts():
    with pytest.raises(torch.OutOfMemoryError, match="cannot run in parts, since it keeps recurrent state"):
        toy(model=lambda: mlp(Tight(), Remembers())).to_mpt("fp32").fit(1)


def test_running_out_is_raised_where_a_callback_would_see_the_batch_twice(monkeypatch):
    monkeypatch.setattr(Tight, "stage", "backward")
    with pytest.raises(torch.OutOfMemoryError, match="To get past this.*memory='least'"):
        toy(model=lambda: mlp(Tight())).to_mpt("fp32").fit(1, cbs=Callback(after_pred=lambda cb: None))


def test_a_write_that_torch_cannot_see_turns_recomputing_off():
    class Unseen(nn.Module):
        def forward(self, x):
            x = x * 1
            x.detach().numpy()[:] *= 3
            return x.sin().square()

    learn, stock = (toy(model=lambda: mlp(*(Unseen() for _ in range(8))), opt_func=SGD) for _ in "ab")
    with pytest.warns(UserWarning, match="no block is recomputed, since .*torch cannot see"):
        learn.to_mpt("fp32", memory="least").fit(1)
    stock.fit(1)
    assert_same(learn, stock, 1e-6)


def test_a_ceiling_that_the_weights_fill_names_them():
    with pytest.warns(UserWarning, match="optimizer's state take .* whatever the batch size.*8-bit Adam"):
        toy(model=lambda: mlp(nn.Linear(16, 4096), nn.Linear(4096, 16))).to_mpt("fp32", memory="1MB").fit(1)


class Awkward(nn.Module):
    "A random run of shared layers, in-place operations, buffers, dropout and branches on the data"

    def __init__(self, seed):
        super().__init__()
        self.shared, self.norm, self.draws = nn.Linear(16, 16), nn.BatchNorm1d(16), random.Random(seed)
        self.register_buffer("average", torch.zeros(16))
        self.choices = [self.draws.randrange(11) for _ in range(24)]

    def forward(self, x):
        earlier = x
        for choice in self.choices:
            x, earlier = self.step(choice, x, earlier), x if choice % 3 == 0 else earlier
        return x

    def step(self, choice, x, earlier):
        if choice == 9 and self.training:
            self.average.lerp_(x.detach().float().mean(0), 0.3)
        if choice == 10:
            x = x * 1
            x[:, self.draws.randrange(16)] = 0
        steps = [
            self.shared,
            self.norm,
            lambda x: self.shared(x).relu_(),
            lambda x: nn.functional.dropout(x, 0.2, self.training),
            lambda x: (x * 1).add_(earlier).tanh(),
            lambda x: x.sin() if x.mean() > 0 else x.cos(),
            lambda x: x * (1 + self.average.clone()),
            lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).softmax(1) + x,
            lambda x: x + 0.1 * torch.randn_like(x) * x,
        ]
        return steps[choice](x) if choice < 9 else x


@pytest.mark.filterwarnings("ignore:to_mpt. memory=")
@pytest.mark.parametrize("seed", range(12))
def test_random_models_get_the_same_gradients_and_buffers_with_each_saving(seed):
    def run(memory):
        learn = toy(model=lambda: mlp(Awkward(seed)), data=rows(256), bs=64, opt_func=SGD)
        learn.to_mpt("fp32", memory=memory).fit(1)
        return learn

    plain, least, ceiling = run("auto"), run("least"), run("70kB")
    assert_same(least, plain, 1e-6)
    assert_same(ceiling, plain, 1e-6)
    assert least.mpt.plan.memory.blocks > 1


def test_8_bit_adam_trains_with_a_quarter_of_the_state():
    from bitsandbytes.optim import AdamW8bit

    def run(opt_func):
        learn = toy(
            model=lambda: mlp(nn.Linear(16, 512), nn.Linear(512, 512), nn.Linear(512, 16)), opt_func=opt_func, lr=1e-3
        )
        fit_in_16_bits(learn.to_mpt("bf16"), 5)
        return learn.recorder.losses, learn.mpt_report().memory["optimizer state"]

    (losses, state), (usual_losses, usual) = run(partial(OptimWrapper, opt=AdamW8bit)), run(Adam)
    assert state < 0.3 * usual and float(losses[-1]) == pytest.approx(float(usual_losses[-1]), rel=0.1)
