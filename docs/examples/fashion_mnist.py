"""Train a convolutional network on Zalando's Fashion-MNIST: mpiexec -n 2 python fashion_mnist.py [CHECKPOINT]

It reads Debian's dataset-fashion-mnist, or the four .gz files in $MPISGD_FASHION_MNIST, and uses GPUs if there are any.
With a checkpoint, a signal stops it with status 75, and the same command resumes it.
"""

import gzip
import math
import os
import sys
from pathlib import Path

import numpy as np
import torch
from mpi4py import MPI
from torch import nn
from torch.utils.data import TensorDataset

import mpisgd.torch

DIRECTORY = Path(os.environ.get("MPISGD_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
BATCH_SIZE, EPOCHS = 128, 3


def read_split(name):
    def read_bytes(file_name, offset):
        return torch.tensor(
            np.frombuffer(gzip.decompress((DIRECTORY / file_name).read_bytes()), np.uint8, offset=offset)
        )

    images = read_bytes(f"{name}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    return TensorDataset(images.to(device), read_bytes(f"{name}-labels-idx1-ubyte.gz", 8).long().to(device))


def create_block(input_count, output_count):
    convolution = nn.Conv2d(input_count, output_count, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(output_count), nn.ReLU())


device = mpisgd.torch.select_device()
train_set, test_set = read_split("train"), read_split("t10k")

torch.manual_seed(0)
head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(48 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
module = nn.Sequential(create_block(1, 24), create_block(24, 48), *head).to(device, memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.05, fused=True)
step_count = EPOCHS * math.ceil(len(train_set) / BATCH_SIZE)
checkpoint = sys.argv[1] if len(sys.argv) > 1 else None

result = mpisgd.torch.train(
    module,
    nn.CrossEntropyLoss(),
    mpisgd.torch.shard_dataset(train_set),
    optimizer,
    batch_size=BATCH_SIZE,
    epochs=EPOCHS,
    scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.004, total_steps=step_count),
    progress=True,
    checkpoint=checkpoint,
    catch_signals=checkpoint is not None,
)
if result.reason == "signal":
    MPI.Finalize()  # or `python -m mpi4py` would abort the job for this status
    sys.exit(75)

if MPI.COMM_WORLD.rank == 0:
    images, labels = test_set.tensors
    module.eval()
    with torch.no_grad():
        predictions = torch.cat([module(part).argmax(1) for part in images.split(500)])
    print(f"test accuracy {(predictions == labels).double().mean():.4f} after {result.history[-1]['seconds']:.0f} s")
