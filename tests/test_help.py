"Each public call explains itself at the prompt, and programs that were written for to_fp16() go on working"

import inspect
import re

import pytest
import torch
from fastai.learner import Learner

import fastai_mpt
from support import toy

METHODS = ["to_mpt", "mpt_report", "mpt_compare", "check_shapes", "check_numerics", "bs_find"]


@pytest.mark.parametrize("name", [*METHODS, *sorted(set(fastai_mpt.__all__) - {"NonFiniteError"})])
def test_the_help_gives_each_argument_and_an_example(name):
    public = getattr(Learner if name in METHODS else fastai_mpt, name)
    parameters = inspect.signature(public.__init__ if isinstance(public, type) else public).parameters
    assert re.findall(r"^- `(\w+)`: ", inspect.getdoc(public), re.M) == [each for each in parameters if each != "self"]
    example = inspect.getdoc(public).partition("Example:")[2]
    assert f"{name}(" in example and compile(inspect.cleandoc(example), name, "exec")


def test_the_scalers_state_moves_to_and_from_torchs():
    learn = toy().to_mpt("fp16", init_scale=512, growth_interval=3)
    learn.fit(1)
    assert list(learn.mixed_precision.scales) == [512, 512, 512, 1024]
    torchs = torch.amp.GradScaler("cpu")
    torchs.load_state_dict(learn.scaler.state_dict())
    assert torchs.state_dict() == learn.scaler.state_dict() and torchs.get_scale() == 1024
    resumed = toy().to_mpt("fp16")
    resumed.scaler.load_state_dict(torchs.state_dict())
    resumed.fit(1)
    assert list(resumed.mixed_precision.scales) == [1024, 1024, 2048, 2048]


def test_a_scaler_that_is_off_has_an_empty_state_and_a_bad_state_changes_nothing():
    learn = toy().to_mpt("bf16")
    learn.scaler.load_state_dict(torch.amp.GradScaler("cpu").state_dict())
    assert learn.scaler.state_dict() == {}
    before = learn.to_mpt("fp16").scaler.state_dict()
    with pytest.raises(ValueError, match="growth_factor=0.5"):
        learn.scaler.load_state_dict(before | {"growth_factor": 0.5, "scale": 8.0})
    assert learn.scaler.state_dict() == before
