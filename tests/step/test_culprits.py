"A message about a NaN names the item, or the function and its line"

import inspect
import re

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.data.all import DataBlock, DataLoaders, RandomSplitter, RegressionBlock, TransformBlock
from fastai.learner import Learner
from fastai.tabular.all import TabularDataLoaders, tabular_learner
from fastai.text.data import SortedDL
from torch import nn

from support import mlp, rows, silent, toy


def warning_of(learn):
    with pytest.warns(UserWarning, match="skipped") as caught:
        learn.to_mpt("bf16").fit(1)
    return next(str(each.message) for each in caught if "skipped" in str(each.message))


class Applies(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x):
        return super().forward(self.function(x))


@pytest.mark.parametrize(
    "function, name, fix",
    [
        (lambda x: torch.log(x + 10), "log", "above 0"),
        (lambda x: (x + 10).sqrt(), "sqrt", "not be negative"),
        (lambda x: torch.acos(x / 10), "acos", "between -1 and 1"),
        (lambda x: x / (x + 11), "div", "divisor"),
    ],
)
def test_the_function_its_layer_and_its_line(device, function, name, fix):
    x, y = rows()
    x[20, 0] = -11
    said = warning_of(toy(device, lambda: nn.Sequential(Applies(function), mlp()), (x, y)))
    line = inspect.getsourcelines(function)[1]
    assert re.search(rf"{name}\(\) gave NaN or infinity in layer '0' \(Applies\) at .*test_culprits.py:{line},", said)
    assert fix in said and "learning rate" not in said


def test_a_function_in_the_loss():
    x, y = rows()
    y[20] = -2
    assert "log() gave NaN or infinity in the loss function at" in warning_of(
        toy(data=(x, y), loss_func=lambda pred, y: F.mse_loss(pred, (y + 1.5).log()))
    )


def test_a_mask_is_not_blamed():
    def masked_root(x):
        weights = x.masked_fill(torch.arange(8) > 3, -torch.inf).softmax(1)
        return weights * (x + 10).sqrt()

    x, y = rows()
    x[20, 0] = -11
    assert "sqrt() gave" in warning_of(toy(model=lambda: nn.Sequential(Applies(masked_root), mlp()), data=(x, y)))


def load(file):
    return torch.from_numpy(np.load(file))


def no_target(file):
    return 0.0


@pytest.mark.parametrize("workers", [0, 2])
def test_the_item_and_its_file(tmp_path, workers):
    files = [tmp_path / f"scan{index}.npy" for index in range(40)]
    for file in files:
        np.save(file, np.ones(8, np.float32))
    block = DataBlock((TransformBlock(load), RegressionBlock), get_y=no_target, splitter=RandomSplitter(seed=0))
    dls = block.dataloaders(files, bs=8, num_workers=workers, device="cpu")
    np.save(bad := dls.train.items[13], np.full(8, np.nan, np.float32))
    assert f"the training set's item 13 ({bad})" in warning_of(silent(Learner(dls, mlp())))


def test_the_row_of_a_table():
    table = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0)}, index=range(100, 140))
    table.loc[117, "y"] = np.inf
    dls = TabularDataLoaders.from_df(table, cont_names=["x"], y_names="y", valid_idx=range(32, 40), bs=8, device="cpu")
    dls.train.shuffle = False  # it would draw its rows with replacement
    assert "row 117 of the table" in warning_of(silent(tabular_learner(dls)))


def test_the_row_of_the_batch_for_another_loader():
    x, y = rows()
    x[[17, 20], 0] = torch.nan
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8)
    clean = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows(8)), 8)
    assert "in that batch's row 1, 4" in warning_of(silent(Learner(DataLoaders(loader, clean), mlp(), nn.MSELoss())))


def test_the_item_of_a_loader_that_sorts_by_length():
    x, y = rows(64)
    y[21] = torch.nan
    items = list(zip(x, y, strict=True))
    train = SortedDL(items, res=list(range(64)), bs=8, shuffle=True, num_workers=0, device="cpu")
    dls = DataLoaders(train, train.new(items[:8], val_res=list(range(8)), shuffle=False), device="cpu")
    assert "the training set's item 21" in warning_of(silent(Learner(dls, mlp(), nn.MSELoss())))
