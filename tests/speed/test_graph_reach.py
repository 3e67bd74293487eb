"Graphs for Hugging Face models and for several shapes, and what makes one out of date"

import gc
from functools import lru_cache, partial

import pytest
import torch
import transformers
from fastai.text import all as text
from fastai.vision import all as fv
from torch import nn

from fastai_mpt.core.device import GRAPH_POOLS
from fastai_mpt.speed.graph import MOST_SHAPES
from support import At, assert_same, mlp, replays, rows, silent, toy


def of_batches(model, batch, count=24, **arguments):
    "A Learner whose batch number i is `batch(i)`"
    batches = [tuple(tensor.cuda() for tensor in batch(index)) for index in range(count)]
    dls = fv.DataLoaders(fv.DataLoader(batches, bs=None), fv.DataLoader(batches[:1], bs=None), device="cuda")
    return silent(fv.Learner(dls, model.cuda(), fv.CrossEntropyLossFlat(), **arguments))


def with_and_without(make, precision="fp16", epochs=1, tolerance=1e-5):
    "Train with and without graphs, compare, and return the Learner that had them"
    learners = []
    for kernels in (["cuda_graph"], []):
        fv.set_seed(0)
        learners.append(make().to_mpt(precision, kernels=kernels))
        learners[-1].fit(epochs)
    assert_same(*learners, tolerance)
    return learners[0]


class Logits(nn.Module):
    def __init__(self, kind, **config):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, vocab_size=32, pad_token_id=0, use_cache=False, **config)
        config.temperature = 1.0
        self.model = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask).logits / self.model.config.temperature


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def sentences(index):
    return torch.randint(1, 32, (4, 8)), (torch.arange(8) < torch.randint(2, 8, (4, 1))).long(), torch.arange(4) % 2


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "gpt2", "llama"])
def test_a_hugging_face_model_with_a_mask_is_replayed(gpu, kind):
    learn = with_and_without(lambda: of_batches(Logits(kind, **SIZES), sentences))
    assert replays(learn).replayed >= 20, replays(learn)


@pytest.mark.parametrize("name, value", [("temperature", 4.0), ("_attn_implementation", "eager")])
def test_a_change_to_its_config_takes_effect(gpu, name, value):
    def make():
        change = At("after_batch", lambda learn: setattr(learn.model.model.config, name, value), 8)
        return of_batches(Logits("bert", **SIZES), sentences, cbs=change)

    assert 7 <= replays(with_and_without(make)).replayed < 20


def texts(lengths, count):
    model = nn.Sequential(
        nn.Embedding(16, 64), nn.Linear(64, 64), nn.Dropout(), nn.AdaptiveAvgPool2d((1, 4)), nn.Flatten()
    )
    return of_batches(model, lambda i: (torch.randint(16, (4, lengths[i % len(lengths)])), torch.arange(4)), count)


@pytest.mark.parametrize("lengths", [(32, 8, 16), (8, 16, 24, 32, 40, 48)])
def test_each_shape_that_comes_back_is_replayed(gpu, lengths):
    assert replays(with_and_without(lambda: texts(lengths, 36), epochs=2)).replayed == 36


def test_several_shapes_take_the_memory_of_the_largest(gpu):
    def reserved(lengths):
        learn, sizes = texts(lengths, 32).to_mpt("fp16", kernels=["cuda_graph"]), []
        learn.fit(1, cbs=At("after_batch", lambda learn: sizes.append(pooled()), 31))
        assert replays(learn).replayed >= 16
        return sizes[0]

    def pooled():
        torch.cuda.empty_cache()
        return sum(part["total_size"] for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"]))

    assert reserved((2048, 1536, 1792, 1280)) <= 1.25 * reserved((2048,))


def test_too_many_shapes_get_one_line_that_advises_padding(gpu, capsys):
    texts(range(8, 8 + 2 * MOST_SHAPES), 32).to_mpt("fp16", kernels=["cuda_graph"]).fit(2)
    assert " ".join(capsys.readouterr().out.split()).count("pad batches to a multiple") == 1


@pytest.mark.parametrize("opened, closed", [("before_batch", "after_loss"), ("before_train", "after_train")])
def test_a_graph_inside_a_callbacks_autocast_sees_the_weights_change(gpu, opened, closed):
    def make():
        autocast = torch.autocast("cuda", torch.half)
        around = fv.Callback(
            **{opened: lambda cb: autocast.__enter__(), closed: lambda cb: autocast.__exit__(*[None] * 3)}
        )
        return toy(gpu, data=rows(8 * 20), cbs=around)

    assert replays(with_and_without(make, tolerance=1e-3)).replayed == 18


@pytest.mark.parametrize(
    "owner, name",
    [
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cudnn, "deterministic"),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    ],
)
def test_a_switch_of_torchs_makes_a_graph_out_of_date(gpu, request, owner, name):
    request.addfinalizer(partial(setattr, owner, name, getattr(owner, name)))
    flip = At("after_batch", lambda learn: setattr(owner, name, not getattr(owner, name)), 8)
    learn = toy(gpu, data=rows(8 * 20), cbs=flip).to_mpt("fp16", kernels=["cuda_graph"])
    learn.fit(1)
    assert 7 <= replays(learn).replayed < 18


@pytest.mark.parametrize("validate", [fv.Learner.validate, fv.Learner.get_preds])
def test_a_validation_inside_an_epoch_records_nothing(gpu, monkeypatch, validate):
    captures, begin = [], torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *args: captures.append(begin(*args)))
    learn = toy(gpu, data=rows(8 * 20), valid=rows(8 * 20)).to_mpt("fp16", kernels=["cuda_graph"])
    counts = []
    learn.fit(
        1,
        cbs=[
            At("after_batch", validate, 5),
            At("after_batch", validate, 9),
            At("after_batch", lambda _: counts.append(len(captures)), 19),
        ],
    )
    assert counts == [2] and replays(learn).replayed == 18


@pytest.mark.parametrize(
    "event, needs_autograd", [("before_fit", False), ("after_batch", False), ("before_step", True)]
)
def test_the_gradients_are_handed_over_unless_someone_could_tell(gpu, event, needs_autograd):
    learn = with_and_without(lambda: toy(gpu, mlp, rows(8 * 20), cbs=fv.Callback(**{event: lambda cb: None})))
    through_autograd = []
    accumulator = torch.autograd.graph.get_gradient_edge(learn.model[2].weight).node
    accumulator.register_prehook(lambda gradients: through_autograd.append(learn.iter))
    learn.fit(1)
    assert (19 in through_autograd) == needs_autograd
    assert replays(learn).replayed == 18


@pytest.mark.parametrize("most, has_graph", [(1e9, True), (1, False)])
def test_no_clock_decides_on_the_graph_of_a_hugging_face_model(gpu, monkeypatch, most, has_graph):
    monkeypatch.setattr("fastai_mpt.choose.MOST_MULTIPLICATIONS", most)
    learn = of_batches(Logits("bert", **SIZES), sentences, 48).to_mpt("fp16")
    learn.fit(1)
    assert (replays(learn).replayed > 0, learn.mpt.plan.source("cuda_graph")) == (has_graph, "hardware")


def numbers(index):
    return torch.randn(8, 6), torch.arange(8) % 3


def small():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


class Positions(nn.Linear):
    @torch.no_grad()
    @lru_cache(maxsize=1)  # noqa: B019
    def positions(self, count):
        return torch.arange(count, device="cuda").float().sin()[:, None]

    def forward(self, x):
        return super().forward(x + self.positions(len(x)))


def test_a_graph_reads_no_tensor_that_a_cache_may_free(gpu):
    def batch(index):
        return tuple(tensor[: (8, 4)[index // 4 % 2]] for tensor in numbers(index))

    assert "lru_cache" in replays(with_and_without(lambda: of_batches(Positions(6, 3), batch))).obstacle


class LearnsItsStart(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.start, self.hidden = nn.Parameter(torch.ones(1, 3)), torch.zeros(8, 3).cuda()

    def forward(self, x):
        output = super().forward(x) + self.hidden
        self.hidden = output.detach()
        return output


def test_a_learnt_first_state_gets_its_gradient(gpu):
    def reset(callback):
        if callback.iter % 4 == 0:
            callback.learn.model.hidden = callback.learn.model.start.repeat(8, 1)

    learn = with_and_without(lambda: of_batches(LearnsItsStart(), numbers, cbs=fv.Callback(before_batch=reset)), "fp32")
    assert replays(learn).replayed and "gradients flow" in replays(learn).obstacle


@pytest.mark.parametrize("event", ["after_pred", "after_loss"])
def test_a_callback_replaces_the_weights_memory_between_the_passes(gpu, event):
    def clamp(callback):
        for weight in callback.learn.model.parameters():
            weight.data = weight.data.clamp(-5, 5)

    learn = with_and_without(lambda: of_batches(small(), numbers, cbs=fv.Callback(**{event: clamp})), "fp32")
    assert replays(learn).replayed


def test_a_callback_gets_the_whole_gradient_of_an_activation_that_a_library_returns(gpu):
    sums = []

    class Saliency(fv.Callback):
        order = -5  # before the RNN's callback takes the activations out

        def after_pred(self):
            if self.training:
                self.activation = self.pred[1]
                self.activation.retain_grad()

        def after_backward(self):
            sums.append(float(self.activation.grad.abs().sum()))

    def make():
        model = text.get_language_model(text.AWD_LSTM, 20, text.awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 8})
        return of_batches(model, lambda i: torch.randint(20, (2, 4, 5)), cbs=[Saliency(), *text.rnn_cbs(2.0, 1.0)])

    with_and_without(make, "fp32")
    assert sums[:24] == pytest.approx(sums[24:], rel=1e-4)


def test_a_loss_that_is_replaced_in_the_middle_of_an_epoch_may_ask_for_gradients(gpu):
    def penalise(learn):
        def loss_func(pred, target):
            loss = nn.functional.cross_entropy(pred, target)
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, list(learn.model.parameters()), create_graph=True)
                loss = loss + sum(gradient.square().sum() for gradient in gradients)
            return loss

        learn.loss_func = loss_func

    learn = with_and_without(lambda: of_batches(small(), numbers, cbs=At("before_batch", penalise, 12)), "fp32")
    assert replays(learn).replayed >= 8


def test_learners_that_a_callback_fits_leave_no_graphs_behind(gpu):
    counts = []

    def probe(callback):
        of_batches(small(), numbers).to_mpt("fp32", kernels=["cuda_graph"]).fit(1)
        gc.collect()
        counts.append(len(set(GRAPH_POOLS.values())))

    learn = of_batches(small(), numbers, cbs=fv.Callback(after_epoch=probe)).to_mpt("fp32", kernels=["cuda_graph"])
    learn.fit(4)
    assert counts == [2] * 4 and replays(learn).replayed >= 12


def test_a_learner_that_only_predicts_gets_a_graph_for_a_long_run(gpu):
    learn = of_batches(small(), numbers, count=64)
    expected = learn.get_preds(0)[0]
    assert torch.equal(learn.to_mpt("fp32").get_preds(0)[0], expected)
    assert learn.mpt.speedups.graph.tally.replayed >= 60
