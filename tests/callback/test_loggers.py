"fastai's loggers, with the real libraries"

import contextlib

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastcore import basics

from fastai_mpt.callback.meters import Column
from support import convnet, fit_in_16_bits, images, rows, toy


def test_tensorboard_traces_the_model_and_logs_the_losses(tmp_path):
    from fastai.callback.tensorboard import TensorBoardCallback
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    learn = toy("cpu", convnet, images()).to_mpt("bf16")
    fit_in_16_bits(learn, 2, cbs=TensorBoardCallback(tmp_path / "runs", log_preds=False))
    log = EventAccumulator(str(tmp_path / "runs")).Reload()
    assert [event.value for event in log.Scalars("valid_loss")] == pytest.approx(
        [row[1] for row in learn.recorder.values]
    )
    assert [len(log.Scalars(title)) for title in ("samples/s", "peak_MB", "skipped")] == [2, 2, 2]
    assert log.Scalars("samples/s")[-1].value == pytest.approx(learn.throughput_meter.samples_per_second)
    assert log.Tags()["graph"] and learn.mpt.precision == "bf16"


def test_wandb_gets_the_configuration_and_the_losses(monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": tmp_path, "CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb
    from fastai.callback import wandb as logger

    # With some releases of fastcore, fastai's callback fails on any Learner's numbers and texts.
    monkeypatch.setattr(
        logger, "init_args", lambda o: basics.init_args(o) if hasattr(o, "__dict__") else {}, raising=False
    )
    # And it uses a name that fastcore 2.3.47 has removed.
    monkeypatch.setattr(logger, "ignore_exceptions", lambda: contextlib.suppress(Exception), raising=False)
    with wandb.init() as run:
        learn = fit_in_16_bits(toy().to_mpt("fp16"), 2, cbs=logger.WandbCallback(log="gradients", log_preds=False))
        assert run.summary["valid_loss"] == pytest.approx(learn.recorder.values[-1][1])
        assert run.summary["samples/s"] == learn.throughput_meter.samples_per_second
        assert run.summary["skipped"] == 0 < run.summary["peak_MB"]
    wandb.teardown()


def test_skipped_batches_are_told_in_their_epoch_and_reach_the_csv(recwarn):
    x, y = rows()
    x[9] = torch.nan
    told = []
    learn = toy(data=(x, y), cbs=[CSVLogger(), Callback(before_validate=lambda cb: told.append(len(recwarn)))]).to_mpt(
        "fp32"
    )
    learn.fit(2)
    assert told == [1, 2] and list(learn.csv_logger.read_log()["skipped"]) == [1, 1]


def test_the_recorders_names_match_its_values_and_a_logger_of_the_users_gets_the_columns():
    class Looks(Callback):
        order = 70

        def before_fit(self):
            names.append(list(self.recorder.metric_names))

        after_epoch = after_batch = before_fit

    class Logger(Callback):
        order = 65

        def before_fit(self):
            self.header, self.rows = list(self.recorder.metric_names), []
            self.learn.logger = self.rows.append

    names, logger = [], Logger()
    toy(cbs=Looks()).to_mpt().fit(1, cbs=logger)
    assert {tuple(each) for each in names} == {("epoch", "train_loss", "valid_loss", "time")}
    assert dict(zip(logger.header, logger.rows[0], strict=True))["skipped"] == 0


@pytest.mark.parametrize("value, shown", [(5.95, "5.95"), (0.5, "0.50"), (1234.56, "1235"), (0, "0")])
def test_a_cell_is_not_printed_with_six_decimals(capsys, value, shown):
    class Fixed(Column):
        title = "fixed"

        def after_train(self):
            self.value = value

    learn = toy(cbs=[Fixed(), CSVLogger()], bars=True)
    learn.fit(1)
    assert capsys.readouterr().out.splitlines()[-1].split()[-2] == shown
