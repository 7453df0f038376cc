"""The training device, its precision and its data loader limits."""

import os

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_ON_GPU = DEVICE.type == "cuda"

# On a CPU, the network already uses every core.
LOADER_PROCESSES = min(8, len(os.sched_getaffinity(0))) if _ON_GPU else 0
CACHE_BYTES = 2 * 2**30  # budget for decoded images
# BF16 needs no loss scaling, unlike FP16, but emulated BF16 is slower than FP32.
HAS_BFLOAT16: bool = (
    torch.cuda.is_bf16_supported(including_emulation=False)
    if _ON_GPU
    else torch.cpu._is_avx512_bf16_supported()
)
