"""Given to vLLM as --worker-extension-cls: its own receiving code then runs with no CUDA device and no CUDA stream.

Its CPU build also packs the experts' weights for its kernel only at the first load, so it is made to do that each time.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import packed_tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

STREAM = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)

torch.accelerator.current_device_index = lambda: "cpu"
torch.accelerator.device_index = torch.cuda.stream = lambda _: nullcontext()
torch.accelerator.synchronize = lambda: None
pynccl.current_stream = lambda: STREAM
packed_tensor._get_streams = lambda device, count: [STREAM] * count


def as_at_first_load(self, *arguments, set_up=UnquantizedFusedMoEMethod._setup_kernel, **options):
    self.moe_kernel = None
    set_up(self, *arguments, **options)


UnquantizedFusedMoEMethod._setup_kernel = as_at_first_load


class Extension:
    pass
