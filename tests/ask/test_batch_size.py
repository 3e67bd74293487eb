import pytest
import torch
from fastai.callback.training import GradientAccumulation
from fastai.data.load import DataLoader
from torch import nn

from fastai_mpt.ask.batches import resized
from fastai_mpt.ask.measure import step_peak
from fastai_mpt.ask.sandbox import PLAIN, Sandbox
from support import assert_at_rest, mlp, rows, toy


class Sizes(nn.Module):
    "Notes every batch size, and has room for `limit` samples"

    seen, limit = set(), 10**9

    def forward(self, x):
        Sizes.seen.add(len(x))
        if len(x) > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x


def wide():
    return toy(model=lambda: nn.Sequential(Sizes(), nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 1)), data=rows(1000))


def test_the_largest_batch_is_the_last_aligned_one_within_the_budget():
    learn = wide()
    found = learn.bs_find(budget="4MB", margin=0.25)
    with Sandbox(learn) as sandbox:
        batches = [resized(sandbox.first_batch(), found.largest + more) for more in (0, 8)]
        peaks = [step_peak(sandbox, PLAIN, sandbox.ready(batch, 2))[0] for batch in batches]
    assert peaks[0] <= 3e6 < peaks[1]
    assert found.largest % 8 == 0 and found.fastest <= found.largest and found.limited_by == "memory"
    assert len(found.plot()) == 2


def test_it_recovers_from_out_of_memory_errors(device, monkeypatch):
    monkeypatch.setattr(Sizes, "limit", 100)
    learn = toy(device, lambda: mlp(Sizes()), rows(1000)).to_mpt("bf16")
    assert learn.bs_find().largest == 96
    learn.fit(1)
    assert_at_rest(learn)


def test_on_a_host_it_never_tries_what_would_not_fit(monkeypatch):
    monkeypatch.setattr("fastai_mpt.core.device.free_host_bytes", lambda: 8e6)
    monkeypatch.setattr(Sizes, "seen", set())
    found = wide().bs_find(budget="1TB")
    assert found.usable_bytes == 3.6e6 and max(Sizes.seen) <= found.largest + 8


def test_the_training_set_is_a_limit_too():
    found = toy(data=rows(50)).bs_find()
    assert (found.largest, found.limited_by) == (48, "the size of the training set")


@pytest.mark.parametrize(
    "arguments, error, words",
    [({"budget": "lots"}, ValueError, "'lots'.*'8GB'"), ({"margin": 1}, ValueError, "margin=1")]
    + [({"budget": 1000}, MemoryError, "Not even a batch of 2")],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        wide().bs_find(**arguments)


def test_frozen_layers_are_mentioned():
    learn = toy()
    assert not learn.bs_find().frozen
    learn.model[0].requires_grad_(False)
    assert "unfreeze" in str(learn.bs_find())


def test_sequence_first_batches_are_refused():
    learn = toy(model=lambda: mlp()[:1])
    learn.dls.train.after_batch = lambda batch: (batch[0].expand(5, -1, -1), batch[1])
    with pytest.raises(ValueError, match="batch of 8 has an input of length 5"):
        learn.bs_find()


@pytest.mark.parametrize("place", [3, 399])
def test_it_sizes_for_the_longest_sample_and_names_its_length(place):
    def found(lengths):
        def pad(samples):
            return nn.utils.rnn.pad_sequence(samples, batch_first=True), torch.zeros(len(samples), 1)

        learn = toy(model=lambda: nn.Sequential(nn.Embedding(2, 64), nn.GELU(), nn.Flatten(), nn.AdaptiveAvgPool1d(1)))
        learn.dls.loaders[0] = DataLoader([torch.ones(n, dtype=torch.long) for n in lengths], 8, create_batch=pad)
        return learn.bs_find("2MB")

    mixed = found([100 if index == place else 10 for index in range(400)])
    assert mixed.largest == found([100] * 400).largest < found([10] * 400).largest
    assert "length 100" in " ".join(str(mixed).split())


def test_the_optimizers_state_counts_although_gradients_accumulate():
    plain, accumulating = (wide().add_cbs(cbs).bs_find(max_bs=2) for cbs in ([], [GradientAccumulation(64)]))
    assert accumulating.trials[0].peak_bytes == plain.trials[0].peak_bytes
