import json
import sys

import pynvml
import pytest

from fastai_mpt import doctor
from fastai_mpt.__main__ import main
from fastai_mpt.ask import probe
from fastai_mpt.ask.doctor import Machine, traps
from fastai_mpt.core.hardware import describe_cpu, gpu_named
from support import raising


def test_this_machine(capsys):
    status = main(["doctor", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert status == 0 and found["ok"], found["findings"]
    assert [row["precision"] for row in found["types"]] == ["fp32", "bf16", "fp16"]
    assert all(row["matmul_speedup"] > 0 and row["conv_speedup"] > 0 for row in found["types"] if row["native"])


@pytest.fixture
def children(tmp_path, monkeypatch):
    "Have the doctor's child processes run other code"

    def write(facts, arithmetic):
        source = f"import ctypes, time\ndef facts(): return {facts}\ndef arithmetic(device, dtype): return {arithmetic}"
        (tmp_path / "child.py").write_text(source)
        monkeypatch.setattr(probe, "__file__", str(tmp_path / "child.py"))

    return write


@pytest.mark.skipif(sys.platform == "win32", reason="no signals")
@pytest.mark.parametrize(
    "fate, words",
    [("ctypes.string_at(0)", "killed by SIGSEGV"), ("time.sleep(60)", "hung"), ("1 / 0", "ZeroDivisionError")]
    + [("{'conv': {'flops': 1, 'correct': False}}", "wrong results")],
)
def test_a_child_that_really_dies_becomes_a_finding(children, fate, words):
    gpu = {"device": "cuda", "name": "Tesla T4", "capability": [7, 5], "built_for": ["sm_75"], "memory": 16e9}
    children(gpu, f"{fate} if dtype == 'float16' else {{'matmul': {{'flops': 1e12, 'correct': True}}}}")
    checkup = doctor(timeout=3)
    (problem,) = (finding for finding in checkup.findings if finding.problem)
    assert "fp16" in problem.what and words in problem.what and problem.fix
    assert not checkup.ok and checkup.types[0]["matmul"] == 1e12 and max(map(len, str(checkup).splitlines())) <= 80


def test_a_v100_with_a_current_torch(children, capsys):
    children({"device": "cuda", "name": "V100", "capability": [7, 0], "built_for": ["sm_75"], "memory": 1}, "1 / 0")
    checkup = doctor()
    assert "no kernels for V100" in checkup.findings[0].what and "cu126" in checkup.findings[0].fix
    assert checkup.types == [] and main(["doctor"]) == 1


CPU = describe_cpu("a CPU", {"bf16"})


@pytest.mark.parametrize(
    "hardware, machine, words",
    [
        (CPU, Machine(None, "550.1"), "CPU build"),
        (CPU, Machine("13.0", "550.1"), "too old for CUDA 13.0"),
        (CPU, Machine("13.0", "580.1", ""), "CUDA_VISIBLE_DEVICES=''"),
        (CPU, Machine(driver_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH), "different versions"),
        (CPU, Machine(driver_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED, has_nvidia_hardware=True), "not loaded"),
        (
            CPU,
            Machine(driver_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, has_nvidia_hardware=True),
            "library is missing",
        ),
        (CPU, Machine(driver_error=pynvml.NVML_ERROR_NO_PERMISSION, has_nvidia_hardware=True), "NVML's error 4"),
        (CPU, Machine(shared_memory=2**26), "/dev/shm has 64 MiB"),
        (CPU, Machine(has_compiler=False), "compiler"),
        (gpu_named("GTX 1660"), Machine(), "NaN"),
        (gpu_named("GTX 1080 Ti"), Machine(), "no fast fp16"),
        (gpu_named("T4"), Machine(), "only emulated"),
    ],
)
def test_known_traps(hardware, machine, words):
    assert words in next(traps(hardware, machine)).what


@pytest.mark.parametrize(
    "driver, visible, causes",
    [
        ("550.1", "0", ["too old"]),
        ("550.1", "1,0", ["too old"]),
        ("550.1", "GPU-8932f937", ["too old"]),
        ("550.1", "-1", ["too old", "CUDA_VISIBLE_DEVICES"]),
        ("580.1", "2", ["CUDA_VISIBLE_DEVICES"]),
        ("580.1", "none", ["CUDA_VISIBLE_DEVICES"]),
        ("580.1", "0", ["sees no GPU."]),
    ],
)
def test_visible_devices_is_blamed_only_if_it_hides_every_gpu(driver, visible, causes):
    found = traps(CPU, Machine("13.0", driver, visible, gpus=2))
    assert all(cause in trap.what for cause, trap in zip(causes, found, strict=True))


@pytest.mark.parametrize(
    "system, triton, compiler", [("win32", "triton-windows", "Visual Studio"), ("linux", "triton ", "g++")]
)
def test_a_missing_compiler_does_not_hide_a_missing_triton(system, triton, compiler):
    first, second = traps(gpu_named("RTX 3090"), Machine(has_compiler=False, has_triton=False, system=system))
    assert triton in first.fix and compiler in second.fix


@pytest.mark.parametrize("system, variable", [("win32", " PATH"), ("linux", "LD_LIBRARY_PATH"), ("darwin", "torch")])
def test_the_fix_for_a_crash_suits_the_system(children, monkeypatch, system, variable):
    children("1 / 0", "None")
    monkeypatch.setattr(sys.modules[doctor.__module__], "_machine", lambda: Machine(system=system))
    (finding,) = doctor().findings
    assert variable in finding.fix and ("LD_" in finding.fix) == (system == "linux")


def test_a_gpu_without_fast_fp16_is_told_how_to_time_it():
    fix = next(traps(gpu_named("GTX 1080 Ti"), Machine())).fix
    assert "stays in fp32" in fix and "mpt_compare" in fix


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND])
@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_driver_that_does_not_start_is_a_problem_only_beside_a_gpu(children, monkeypatch, code, has_gpu):
    monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVMLError(code)))
    monkeypatch.setattr("fastai_mpt.ask.doctor.has_nvidia_hardware", lambda: has_gpu)
    children({"device": "cpu"}, {"matmul": {"flops": 1e9, "correct": True}})
    assert doctor(progress=False).ok != has_gpu
