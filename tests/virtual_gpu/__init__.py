"A CUDA GPU for a machine that has none. See README.md."

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILDS = HERE.parents[1] / "build"
GPUS = {  # capability, processors, GB, GB/s, and TFLOPS in fp32, TF32 and 16 bits with sums in fp32
    "Tesla V100-SXM2-16GB": (7, 0, 80, 16, 900, 15.7, 0, 125),
    "Tesla T4": (7, 5, 40, 15, 320, 5.0, 0, 40),  # at the clocks that its 70 W allow
    "NVIDIA GeForce RTX 2080": (7, 5, 46, 8, 448, 10.1, 0, 40),
    "NVIDIA GeForce RTX 3090": (8, 6, 82, 24, 936, 25, 35.6, 71),
    "NVIDIA GeForce RTX 4090": (8, 9, 128, 24, 1008, 55, 82.6, 165),
    "NVIDIA H100 80GB HBM3": (9, 0, 132, 80, 3350, 60, 495, 990),
}
# These work on a GPU without a kernel.
REAL = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_local_scalar_dense"}
REAL |= {"_efficientzerotensor", "_resize_output_", "_fused_sdp_choice", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}
# These start kernels though they are not registered for CUDA.
ALSO = ["aten::copy_", "aten::convolution", "aten::_convolution"]


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Spec(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char * 64), *_fields(ctypes.c_int, "major minor processors")]
    _fields_ += _fields(ctypes.c_double, "bytes bandwidth fp32 tf32 half host_factor")
    _fields_ += _fields(ctypes.c_int, "is_dry counts_cpu_time")


class Counts(ctypes.Structure):
    """Since the start: the kernels and graphs that were launched, the syncs with the default stream and with others,
    the seconds that the host waited and that the GPU worked, and the replays of graphs"""

    _fields_ = _fields(ctypes.c_double, "launches syncs side_syncs waited busy replays")


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent  # without importing it


def obstacle() -> str | None:
    "Why the GPU cannot be built on this machine, if it cannot"
    if sys.platform != "linux":
        return "it needs Linux"
    if not shutil.which("g++"):
        return "it needs g++"
    if not (_torch_folder() / "lib" / "libtorch_cuda.so").exists():
        return "this is a CPU build of torch"
    if not any(_torch_folder().parent.glob("nvidia/cu13/include/crt")):
        return "it needs a torch for CUDA 13, and the headers in nvidia-cuda-crt"
    return None


def build() -> Path:
    "The folder of its libraries, which are compiled once for each version of torch and of their sources"
    torch = _torch_folder()
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))
    key = hashlib.sha1(sources + (torch / "version.py").read_bytes()).hexdigest()[:12]
    built = BUILDS / f"virtual-gpu-{key}"
    if built.exists():
        return built
    BUILDS.mkdir(exist_ok=True)
    work = Path(tempfile.mkdtemp(dir=BUILDS))
    includes = [f"-I{path}" for path in (torch / "include", torch.parent / "nvidia" / "cu13" / "include")]
    flags = ["-shared", "-fPIC", "-O1", "-w", f"-L{work}", f"-L{torch / 'lib'}", *includes]
    with_torch = ["-l:libcuda.so.1", "-ltorch_cuda", "-ltorch_cpu", "-lc10_cuda", "-lc10"]
    for command, library in [
        (["gcc", "nvml.c"], "libnvidia-ml.so.1"),
        (["g++", "-std=c++20", "runtime.cpp"], "libcuda.so.1"),
        (["g++", "-std=c++20", "operations.cpp", *with_torch], "operations.so"),
    ]:
        subprocess.run([*command, *flags, f"-Wl,-soname,{library}", "-o", work / library], cwd=HERE, check=True)
    return work.rename(built)


def plug_in(gpu: str = "RTX 2080", dry: bool = False, cpu_time: bool = False) -> None:
    "Call this before importing torch. README.md explains `dry` and `cpu_time`"
    global spec, counts, now
    if "torch" in sys.modules:
        raise RuntimeError("Plug the virtual GPU in before importing torch")
    names = [name for name in GPUS if gpu in name]
    if len(names) != 1:
        raise ValueError(f"{gpu!r} should name one of {list(GPUS)}")
    built = build()
    ctypes.CDLL(built / "libnvidia-ml.so.1")
    runtime = ctypes.CDLL(built / "libcuda.so.1", ctypes.RTLD_GLOBAL)  # so its names come before the real runtime's
    runtime.virtual_gpu_spec.restype = ctypes.POINTER(Spec)
    runtime.virtual_gpu_counts.restype = ctypes.POINTER(Counts)
    spec, counts = runtime.virtual_gpu_spec().contents, runtime.virtual_gpu_counts().contents
    now = runtime.virtual_gpu_now
    now.restype = ctypes.c_double
    spec.major, spec.minor, spec.processors, gb, gb_per_second, *tflops = GPUS[names[0]]
    spec.name, spec.bytes, spec.bandwidth = names[0].encode(), gb * 2**30, gb_per_second * 1e9
    spec.fp32, spec.tf32, spec.half = (1e12 * rate for rate in tflops)
    spec.is_dry, spec.counts_cpu_time = dry, cpu_time
    spec.host_factor = float(os.environ.get("VIRTUAL_GPU_HOST", 1))
    time.perf_counter = now
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # torch's own overrides in Triton

    import torch

    torch._C._cuda_getArchFlags = lambda: "sm_70 sm_75 sm_80 sm_86 sm_90"
    operations = ctypes.CDLL(built / "operations.so")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in torch._C._dispatch_get_all_op_names():
            space, _, rest = name.partition("::")
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA") and rest.split(".")[0] not in REAL
            if space == "aten" and (has_kernel or name in ALSO):
                results = torch._C._get_schema(*name.partition(".")[::2]).returns
                if not any(result.alias_info and not result.alias_info.is_write for result in results):  # a view
                    operations.virtual_gpu_take_over(space.encode(), rest.encode())
        from virtual_gpu import kernels  # noqa: F401
