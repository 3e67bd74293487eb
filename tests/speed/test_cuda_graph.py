"When a fit takes a CUDA graph"

import pytest
import torch
from fastai.layers import Lambda

from fastai_mpt.core.device import Stamp
from support import assert_same, mlp, replays, rows, toy

SETTINGS = {"gain": 2}


@pytest.fixture
def gpu_idles(monkeypatch):
    "Whether the GPU keeps up with Python in the steps that are timed"
    answer = [True]
    monkeypatch.setattr(Stamp, "since", lambda self, start: self.time - start.time + (0 if answer[0] else 1))
    return answer


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16", "fp16"])
def test_any_precision_gets_a_graph_once_the_gpu_waits_and_the_numbers_stay(gpu, gpu_idles, precision):
    learn, plain = (toy(gpu, data=rows(8 * 20)).to_mpt(precision, kernels=kernels) for kernels in ("auto", []))
    learn.fit(2), plain.fit(2)
    assert (learn.mpt.plan.kernels, learn.mpt.plan.source("cuda_graph")) == (("cuda_graph",), "measured")
    assert replays(learn).replayed == 20 and not replays(plain).calls
    assert_same(learn, plain)


def test_a_gpu_that_is_busy_gets_none_and_each_fit_looks_again(gpu, gpu_idles):
    learn, outcomes = toy(gpu, data=rows(8 * 40)).to_mpt("bf16"), []
    for gpu_idles[0] in (False, True, False):
        learn.fit(1)
        outcomes.append(learn.mpt.plan.kernels)
    assert outcomes == [(), ("cuda_graph",), ()] and "the GPU was done at 10" in learn.mpt.plan.reasons["cuda_graph"]


@pytest.mark.parametrize("batches, epochs", [(30, 1), (15, 4)])
def test_a_short_fit_or_short_epochs_get_none(gpu, gpu_idles, batches, epochs):
    learn = toy(gpu, data=rows(8 * batches)).to_mpt("bf16")
    learn.fit(epochs)
    assert not learn.mpt.plan.kernels


def test_a_line_says_why_a_model_has_no_graph(gpu, gpu_idles, capsys):
    learn = toy(gpu, lambda: mlp(Lambda(lambda x: x * SETTINGS["gain"])), rows(8 * 20)).to_mpt("bf16")
    learn.fit(3)
    assert capsys.readouterr().out.count("uses 'SETTINGS'") == 1 and not replays(learn).replayed


def replayed_in_validation(learn, batches):
    tallies, graph = [], learn.mpt.speedups.graph
    with learn.model.register_forward_hook(lambda *_: tallies.append(graph.tally)):
        learn.get_preds(dl=learn.dls.valid.new(list(zip(*rows(8 * batches), strict=True))))
    return tallies[-1].replayed


def test_predictions_need_a_longer_pass_unless_the_graph_was_asked_for(gpu, gpu_idles):
    learn, asked = (toy(gpu, data=rows(8 * 40)).to_mpt("bf16", kernels=k) for k in ("auto", ["cuda_graph"]))
    learn.fit(1), asked.fit(1)
    assert [replayed_in_validation(learn, batches) for batches in (63, 64)] == [0, 63]
    assert replayed_in_validation(asked, 16) == 15


def test_analyses_do_not_time_a_graph_that_the_fit_could_not_use(gpu, monkeypatch):
    learn = toy(gpu).to_mpt("bf16", kernels=["cuda_graph"])
    learn.fit(1)
    recorded = []
    monkeypatch.setattr("fastai_mpt.speed.graph.Recording", lambda *args: recorded.append(args))
    learn.mpt_compare()
    assert "fewer than 16" in replays(learn).obstacle and not recorded


@pytest.mark.parametrize("batches, has_graph", [(20, False), (64, True)])
def test_mpt_compare_times_predictions_with_a_graph_only_if_they_would_get_one(gpu, monkeypatch, batches, has_graph):
    replayed, stock = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(1), stock(graph)))
    toy(gpu, valid=rows(8 * batches)).mpt_compare(1, inference=True)
    assert bool(replayed) == has_graph
