"Graphs for Hugging Face models and for several shapes, and what makes one out of date"

from functools import partial

import pytest
import torch
import transformers
from fastai.vision import all as fv
from torch import nn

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


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "gpt2"])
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
    assert " ".join(capsys.readouterr().out.split()).count("pad them to a multiple") == 1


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
