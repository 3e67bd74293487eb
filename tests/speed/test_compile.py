import gc
import shutil

import pytest
import torch
from fastai.learner import load_learner
from fastai.torch_core import params
from torch import nn

from support import assert_at_rest, assert_same, convnet, flat_weights, images, mlp, rows, toy


@pytest.mark.real_gpu
def test_compiling_lasts_through_a_whole_workflow_without_recompiling(device, mode, capsys):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(torch.is_grad_enabled()) or graph(*args)

    def run(**arguments):
        learn = toy(device, convnet, images(36), splitter=lambda model: [params(model[:3]), params(model[3:])])
        learn.to_mpt(**mode, **arguments).lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        learn.fine_tune(2)
        return learn

    compiled, eager = run(compile={"backend": backend}), run()
    assert "compiling" in capsys.readouterr().out
    assert graphs and len(calls) >= 3 * 4 and all(calls)
    assert_same(flat_weights(compiled), flat_weights(eager), 1e-3)
    assert list(torch.load(compiled.save("m", with_opt=False))) == list(eager.model.state_dict())
    assert_at_rest(compiled)
    count = len(graphs)
    compiled.fine_tune(3)
    assert len(graphs) == count


@pytest.mark.real_gpu
def test_a_failing_compiler_falls_back_with_the_reason(device):
    def backend(graph, inputs):
        raise RuntimeError("no working C++ compiler")

    learn, eager = toy(device).to_mpt("bf16", compile={"backend": backend}), toy(device).to_mpt("bf16")
    with pytest.warns(UserWarning, match="torch.compile failed.*no working C\\+\\+ compiler"):
        learn.fit(2)
    eager.fit(2)
    assert_same(learn, eager)
    assert "failed" in learn.mpt_report().notes["compile"]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error:torch.compile failed", "ignore:.*skipped")
@pytest.mark.real_gpu
def test_the_real_compiler_with_a_bad_batch_and_an_export(device):
    x, y = rows()
    x[9, 0] = torch.nan
    learners = [toy(device, lambda: mlp(nn.BatchNorm1d(16)), (x, y)).to_mpt("bf16", compile=c) for c in (True, False)]
    for learn in learners:
        learn.fit(2, 1e-3)
    assert learners[0].mpt.n_skipped == 2 and learners[0].mpt.speedups.compiler.function is not None
    assert_same(*(learn.get_preds()[0] for learn in learners), 0.03)
    note = learners[0].mpt_report().notes["compile"]
    assert note.startswith("took") and note.endswith((" steps", "is no faster"))
    learners[0].dls.new_empty = lambda: None
    learners[0].export()
    assert_same(flat_weights(load_learner("export.pkl", cpu=False)), flat_weights(learners[0]))


def test_one_learners_shapes_do_not_make_anothers_dynamic():
    inputs = []

    def backend(graph, examples):
        inputs.extend(examples)
        return graph

    for size in (6, 7):
        toy("cpu", convnet, rows(16, (3, size, size))).to_mpt("bf16", compile={"backend": backend}).fit(1)
    assert inputs and all(isinstance(value, torch.Tensor) for value in inputs)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("arguments", [{"keep_fp32": "0"}, {"kernels": "depthwise_backward"}])
@pytest.mark.real_gpu
def test_wrapped_layers_are_compiled_once(device, arguments, precision):
    graphs = []

    def model():
        return convnet().insert(3, nn.Conv2d(8, 8, 5, padding=2, groups=8))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    learn = toy(device, model, images()).to_mpt(precision, compile={"backend": backend}, **arguments)
    for _ in range(3):
        learn.fit(1)
        gc.collect()
    assert len(graphs) == 1
