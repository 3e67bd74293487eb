"Programs are written against these. Add to them; never change or remove one"

import inspect
import subprocess
import sys
from dataclasses import fields

import pytest
from fastai.learner import Learner

import fastai_mpt
from fastai_mpt.ask import batch_size, compare, doctor, numerics, report, shapes
from support import toy

SIGNATURES = {
    "to_mpt": "(self, precision='auto', *, master_weights=False, loss_scale='dynamic', init_scale=65536.0, "
    "growth_factor=2.0, backoff_factor=0.5, growth_interval=2000, keep_fp32=(), on_nonfinite='fix', "
    "channels_last='auto', fused='auto', kernels='auto', compile=False, meters=True, verbose=True)",
    "mpt_report": "(self)",
    "mpt_compare": "(self, rounds=5, emulated=False)",
    "check_shapes": "(self, gpu=None, precision=None, measure=False)",
    "check_numerics": "(self, precision=None, loss_scale=None)",
    "bs_find": "(self, budget=None, margin=0.1, max_bs=None)",
    "doctor": "(timeout=120, progress=True)",
    "LossScaling": "(self, loss_scale='dynamic', init_scale=65536.0, growth_factor=2.0, backoff_factor=0.5, "
    "growth_interval=2000, min_scale=None, max_scale=None)",
    "TensorCoreCheck": "(self, gpu=None, only_on_tensor_cores=False)",
    "ThroughputMeter": "(self)",
    "MemoryMeter": "(self)",
}
ADDED = dict.fromkeys(["mpt_report", "mpt_compare", "check_shapes", "check_numerics", "bs_find"], ", data=None")
ADDED["mpt_compare"] += ", steps=0, inference=False, lr=None"
ADDED["mpt_report"] += ", about='speed'"
ADDED["bs_find"] += ", inference=False"
ADDED["to_mpt"] = ", memory='auto', loader='auto', plan=None, part_size=None"
RESULTS = {
    report.Report: "verdict limit limits changes precision_ceiling plan dtypes seconds time_is_estimated "
    "samples_per_second achieved_flops peak_flops memory skipped utilisation joules throttled_by",
    shapes.ShapeReport: "rules findings tensor_core_share",
    numerics.NumericsReport: "precision loss_scale layers exponents keep_fp32",
    compare.Comparison: "hardware setups",
    batch_size.BatchSizes: "largest fastest usable_bytes limited_by trials",
    doctor.Checkup: "versions device types findings",
}


def test_names():
    callbacks = {"LossScaling", "MasterWeights", "MemoryMeter", "TensorCoreCheck", "ThroughputMeter"}
    assert set(fastai_mpt.__all__) == callbacks | {"NonFiniteError", "doctor"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    public = getattr(fastai_mpt, name, None) or getattr(Learner, name)
    parameters = inspect.signature(public.__init__ if isinstance(public, type) else public).parameters.values()
    found = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    assert found == SIGNATURES[name][:-1] + ADDED.get(name, "") + ")"


@pytest.mark.parametrize("result", RESULTS)
def test_result_fields(result):
    assert set(RESULTS[result].split()) <= {field.name for field in fields(result)}


def test_plan_fields():
    names = "precision master_weights channels_last fused kernels fp32_layers reasons error written workload"
    learn = toy().to_mpt("bf16", kernels=["lstm_matmul"])
    learn.fit(1)
    plan = learn.mpt.plan
    assert all(hasattr(plan, name) and name in plan.to_dict() for name in names.split())
    assert (plan.kernels, plan.keep_fp32, plan.reasons["lstm_matmul"]) == (("lstm_matmul",), ("2",), "as asked")


def test_importing_starts_neither_cuda_nor_nvml():
    script = (
        "import pynvml, torch, fastai.basics; started = []; "
        "pynvml.nvmlInit = torch.cuda._lazy_init = lambda: started.append(1); "
        "import fastai_mpt; assert not started and not torch.cuda.is_initialized()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
