import pytest
import torch

from fastai_mpt.core.hardware import describe, describe_cpu, describe_gpu, gpu_named
from support import described_as, toy

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(
    "name, capability, candidate, native, tensor_cores",
    [
        ("Tesla P100-SXM2-16GB", (6, 0), "fp16", {"fp16"}, False),
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), "fp16", set(), False),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16", {"fp16"}, True),
        ("Tesla T4", (7, 5), "fp16", {"fp16"}, True),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), None, {"fp16"}, False),
        ("Quadro T1000", (7, 5), None, {"fp16"}, False),
        ("NVIDIA GeForce RTX 2080 Ti", (7, 5), "fp16", {"fp16"}, True),
        ("NVIDIA GeForce RTX 3090", (8, 6), "bf16", {"fp16", "bf16"}, True),
        ("NVIDIA GeForce RTX 4090", (8, 9), "bf16", {"fp16", "bf16"}, True),
        ("NVIDIA GeForce RTX 5090", (12, 0), "bf16", {"fp16", "bf16"}, True),
        ("NVIDIA A100-SXM4-40GB", (8, 0), "bf16", {"fp16", "bf16"}, True),
        ("NVIDIA H100 PCIe", (9, 0), "bf16", {"fp16", "bf16"}, True),
    ],
)
def test_gpus(name, capability, candidate, native, tensor_cores):
    gpu = describe_gpu(name, capability)
    assert (gpu.candidate, set(gpu.native), gpu.tensor_cores) == (candidate, native, tensor_cores)


@pytest.mark.parametrize(
    "name, capability, tensor_cores",
    [("v100", (7, 0), True), ("1080 Ti", (6, 1), False), ("GTX1660Ti", (7, 5), False), ("1650", (7, 5), False)]
    + [("A100", (8, 0), True), ("A10G", (8, 6), True), ("rtx-4090", (8, 9), True), ("RTX A6000", (8, 6), True)]
    + [("Quadro RTX 5000", (7, 5), True), ("RTX 2000 Ada Generation", (8, 9), True), ("T1000", (7, 5), False)]
    + [("Quadro P1000", (6, 1), False), ("A1000", (8, 6), True), ("NVIDIA 1080 Ti", (6, 1), False)]
    + [("Nvidia 4090", (8, 9), True), ("GeForce 2070", (7, 5), True), ("NVIDIA A10", (8, 6), True)]
    + [("RTX 2050", (8, 6), True), ("2050 Laptop", (8, 6), True), ("RTX 2060", (7, 5), True)],
)
def test_gpus_by_name(name, capability, tensor_cores):
    assert (gpu_named(name).capability, gpu_named(name).tensor_cores) == (capability, tensor_cores)


@pytest.mark.parametrize("name", ["RTX 5000", "rtx4000", "3000"])
def test_a_name_that_several_generations_share_is_refused(name):
    with pytest.raises(ValueError, match="several generations"):
        gpu_named(name)


def test_unknown_gpu_gets_a_suggestion():
    with pytest.raises(ValueError, match="'V10O'.*Did you mean 'V100'"):
        gpu_named("V10O")


@pytest.mark.parametrize(
    "flags, limit, candidate",
    [({"avx2"}, "", None), ({"avx512_f"}, "", None), ({"avx512_bf16"}, "", "bf16"), ({"bf16"}, "", "bf16")]
    + [({"amx_bf16"}, "AVX512_CORE", None), ({"amx_bf16"}, "AVX2", None), ({"amx_bf16"}, "AVX512_CORE_AMX", "bf16")],
)
def test_cpus_never_offer_an_emulated_type(flags, limit, candidate):
    assert describe_cpu("a CPU", flags, limit).candidate == candidate


@pytest.mark.parametrize(
    "capability, built_for, runs",
    [((7, 0), CU130, False), ((6, 1), CU130, False), ((8, 9), CU130, True), ((13, 0), CU130, True)]
    + [((6, 1), ["sm_60", "sm_70"], True), ((12, 0), ["sm_80", "sm_90a"], False), ((9, 0), ["gfx90a"], True)],
)
def test_missing_kernels(capability, built_for, runs):
    assert (describe_gpu("a GPU", capability, built_for).missing_kernels is None) == runs


def test_to_mpt_refuses_a_torch_without_kernels():
    described_as(describe_gpu("Tesla V100", (7, 0), CU130))
    learn = toy()
    with pytest.raises(RuntimeError, match="no kernels for Tesla V100.*cu126"):
        learn.to_mpt()
    assert not hasattr(learn, "mpt")


@pytest.mark.parametrize(
    "hardware, precision, words",
    [(gpu_named("V100"), "bf16", "emulated on V100"), (gpu_named("GTX 1660"), "fp16", "NaN")],
)
def test_a_poor_type_by_name_works_and_warns(hardware, precision, words):
    described_as(hardware)
    with pytest.warns(UserWarning, match=words):
        assert toy().to_mpt(precision).mpt.precision == precision


def test_this_device(device):
    assert describe(torch.device(device)).kind == device


@pytest.mark.parametrize(
    "cuda, built_for, runs",
    [
        ("12.6", ["sm_80", "sm_86"], False),
        ("13.2", ["sm_80"], True),
        ("12.6", ["sm_87"], True),
        ("12.6", ["compute_80"], True),
    ],
)
def test_a_jetson_orin_needs_its_own_kernels_before_cuda_13_2(monkeypatch, cuda, built_for, runs):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert (describe_gpu("Orin", (8, 7), built_for).missing_kernels is None) == runs
