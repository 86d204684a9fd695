"""Trains on a fixed batch with plain DDP under torchrun. Prints the seconds per step."""

import sys
import time
from datetime import timedelta

import torch
from torch import distributed

from benchmarks.instrumented import build_network
from trainyard.models.architectures.resnet import ResNet, ResNetConfig

network_name, step_count = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo", timeout=timedelta(seconds=10))
model = ResNet(ResNetConfig(leak=0.1), (3, 32, 32), 10) if network_name == "resnet32" else build_network(10)
model = torch.nn.parallel.DistributedDataParallel(model.to(memory_format=torch.channels_last))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=2e-4)
local_batch_size = 128 // distributed.get_world_size()
images = torch.rand(local_batch_size, 3, 32, 32).contiguous(memory_format=torch.channels_last)
labels = torch.randint(10, (local_batch_size,))
start_time = time.perf_counter()
for _ in range(step_count):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
if distributed.get_rank() == 0:
    print((time.perf_counter() - start_time) / step_count)
distributed.destroy_process_group()
