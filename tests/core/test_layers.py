import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from fastai_mpt.core.layers import Wrappers, loss_networks, select_layers

MODEL = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2)))


@pytest.mark.parametrize(
    "selectors, names",
    [
        ("0", ("0",)),
        (["1.*"], ("1.0", "1.1")),
        (nn.Linear, ("0", "1.1")),
        (MODEL[1], ("1",)),
        (["0", MODEL[0]], ("0",)),
    ],
)
def test_selectors(selectors, names):
    assert select_layers(MODEL, selectors) == names


def test_networks_are_found_in_closures_and_partials():
    network = nn.Linear(2, 2)
    assert loss_networks(lambda p, t: network(p)) == [network]
    assert loss_networks(partial(print, net=network)) == [network]
    assert loss_networks(nn.MSELoss()) == []


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_while_wrapped_is_an_ordinary_model(clone):
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with Wrappers([(model, lambda *call: "wrapped")]):
        twin = clone(model)
        assert model(x) == "wrapped"
    twin.weight.data.zero_()
    assert torch.equal(twin(x)[0], twin.bias)
