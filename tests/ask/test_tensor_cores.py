import pytest
import torch
from torch import nn

from fastai_mpt.ask.shapes import tensor_core_share
from fastai_mpt.core.hardware import describe
from support import rows, toy


@pytest.mark.parametrize(
    "kernel, share",
    [
        ("volta_fp16_s884gemm_fp16_128x128_ldg8_f2f_tn", 1),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32", 1),
        ("nvjet_tst_128x256_64x4", 1),
        ("pytorch_flash::flash_fwd_kernel", 1),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma", 0),
        ("volta_sgemm_128x64_nn", 0),
        ("vectorized_elementwise_kernel", 0),
    ],
)
def test_kernel_names(kernel, share):
    assert tensor_core_share([(kernel, 2.0), ("Memcpy DtoD", 2.0)]) == share / 2


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_the_profiler_sees_tensor_cores():
    def model():
        return nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 1))

    share = toy("cuda", model, rows(4096), bs=4096).to_mpt("fp16").check_shapes().tensor_core_share
    assert (share > 0.2) == describe(torch.device("cuda")).tensor_cores


def test_fp32_attention_needs_tf32_to_run_on_tensor_cores():
    kernels = [("fmha_cutlassF_f32_aligned_64x64_rf_sm70", 1.0), ("fmha_cutlassF_f16_aligned_64x64_rf_sm70", 1.0)]
    assert tensor_core_share(kernels, has_tf32=False) == 0.5
