"Plugs the GPU into every Python process that `python -m tests.virtual_gpu` leads to."

import os

import virtual_gpu

modes = os.environ.get("VIRTUAL_GPU_MODE", "").split(",")
virtual_gpu.plug_in(os.environ["VIRTUAL_GPU"], dry="dry" in modes, cpu_time="cpu_time" in modes)
