from types import SimpleNamespace

import pynvml
import pytest
import torch

from fastai_mpt.core.hardware import Reading, Sensors


def unsupported(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def test_a_missing_library_leaves_blanks(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    assert Sensors(torch.device("cuda", 0)).read() == Reading()


def test_the_gpu_is_found_by_uuid_and_unsupported_calls_leave_blanks(monkeypatch):
    calls = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetHandleByUUID": {"GPU-of-1": "second"}.get,
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu={"second": 40}[handle]),
        "nvmlDeviceGetTotalEnergyConsumption": unsupported,
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=7),
        "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: 0x1 | 0x4 | 0x20 | 0x40,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: SimpleNamespace(uuid=f"of-{d.index}"))
    assert Sensors(torch.device("cuda", 1)).read() == Reading(0.4, None, 7, ("heat", "power cap"))


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_a_real_gpu_reports_its_memory():
    held = torch.ones(2**24, device="cuda")
    assert Sensors(held.device).read().used_bytes > held.nbytes
