"""Reference implementations in the style of PyTorch's tutorials.

They use trainyard's network, so that both implementations do the same computation.
"""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from trainyard.models.architectures.adapters import PerImageStandardization
from trainyard.models.architectures.resnet import ResNet, ResNetConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOADER_OPTIONS = {"num_workers": 8, "pin_memory": True} if DEVICE == "cuda" else {}


class NpzDataset(Dataset):
    def __init__(self, npz_path: str, split: str, transform: transforms.Compose, limit: int | None = None) -> None:
        arrays = np.load(npz_path)
        self.images = np.ascontiguousarray(arrays[split][:limit].transpose(0, 2, 3, 1))
        self.labels, self.transform = arrays[f"{split}_labels"][:limit], transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def build_resnet32() -> torch.nn.Module:
    model = torch.nn.Sequential(PerImageStandardization((3, 32, 32)))
    model.add_module("network", ResNet(ResNetConfig(leak=0.1, bn_eps=1e-3), (3, 32, 32), 10))
    return model.to(DEVICE)


def create_training_loader(npz_path: str, batch_size: int = 128) -> DataLoader:
    augment = transforms.Compose(
        [transforms.RandomCrop(32, 2), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )
    return DataLoader(
        NpzDataset(npz_path, "train", augment), batch_size, shuffle=True, drop_last=True, **LOADER_OPTIONS
    )


def train_step(
    model: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> Tensor:
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
    loss.backward()
    optimizer.step()
    return loss


@torch.no_grad()
def count_correct(model: torch.nn.Module, loader: DataLoader) -> int:
    return sum((model(images.to(DEVICE)).argmax(1).cpu() == labels).sum().item() for images, labels in loader)


def load_network(run_directory: str) -> torch.nn.Module:
    from trainyard.models.loading.loader import load_model
    from trainyard.schemas.settings.model_steps import ModelSettings

    return load_model(run_directory, ModelSettings(), (3, 32, 32), []).module


def time_eager_training(npz_path: str, step_count: str, batch_size: str = "128", run_directory: str = "") -> None:
    """Print the mean seconds per step."""
    loader = create_training_loader(npz_path, int(batch_size))
    model = load_network(run_directory).to(DEVICE).train() if run_directory else build_resnet32()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=2e-4)
    start_time = time.perf_counter()
    for images, labels in islice(chain.from_iterable(repeat(loader)), int(step_count)):
        loss = train_step(model, optimizer, images, labels)
    loss.item()
    print((time.perf_counter() - start_time) / int(step_count))


def time_compiled_training(npz_path: str, step_count: str) -> None:
    """Print the best-case seconds per step: bf16, channels-last, and one batch that is already on the device."""
    images, labels = (tensor.to(DEVICE) for tensor in next(iter(create_training_loader(npz_path))))
    images, model = (tensor.to(memory_format=torch.channels_last) for tensor in (images, build_resnet32()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=2e-4, fused=True)
    network = torch.compile(model, mode="reduce-overhead")

    def forward_in_bf16(batch: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return network(batch).float()

    for count in (10, int(step_count)):  # the first ten steps include compilation and graph capture
        start_time = time.perf_counter()
        for _ in range(count):
            loss = train_step(forward_in_bf16, optimizer, images, labels)
        loss.item()
    print((time.perf_counter() - start_time) / int(step_count))


def export_onnx(run_directory: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        example = (torch.zeros(2, 3, 32, 32),)
        torch.onnx.export(
            load_network(run_directory),
            example,
            f"{directory}/model.onnx",
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )


def train_one_cycle(npz_path: str, epochs: str, weights_path: str) -> None:
    """Train with a one-cycle schedule, save the weights, and print the test accuracy."""
    torch.manual_seed(0)
    loader, model = create_training_loader(npz_path), build_resnet32()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, epochs=int(epochs), steps_per_epoch=len(loader))
    for _ in range(int(epochs)):
        for images, labels in loader:
            train_step(model, optimizer, images, labels)
            scheduler.step()
        torch.save(model.state_dict(), weights_path)
    test_set = NpzDataset(npz_path, "test", transforms.ToTensor())
    print(count_correct(model.eval(), DataLoader(test_set, 100, **LOADER_OPTIONS)) / len(test_set))


def export_and_attack(npz_path: str, weights_path: str) -> None:
    """Export the model to ONNX, and print the accuracy under AutoAttack."""
    from pyautoattack import AutoAttack

    model, test_set = build_resnet32().eval(), NpzDataset(npz_path, "test", transforms.ToTensor())
    model.load_state_dict(torch.load(weights_path))
    images, labels = (tensor.to(DEVICE) for tensor in next(iter(DataLoader(test_set, len(test_set)))))
    torch.onnx.export(model, (images[:2],), f"{weights_path}.onnx", verbose=False)
    attack = AutoAttack(model, norm="Linf", eps=8 / 255, seed=0, device=DEVICE)
    print((attack.run_standard_evaluation(images, labels)[1] == labels).float().mean().item())


def evaluate_checkpoints(npz_path: str, bucket: str, limit: str) -> None:
    """Download each checkpoint in `bucket`, and print its number of correct predictions."""
    from minio import Minio
    from safetensors.torch import load_file

    credentials = (os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    client = Minio(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"), *credentials, secure=False)
    loader = DataLoader(NpzDataset(npz_path, "test", transforms.ToTensor(), int(limit)), 100, **LOADER_OPTIONS)
    model = build_resnet32().eval()
    with tempfile.TemporaryDirectory() as directory:
        for checkpoint_object in client.list_objects(bucket, "run/checkpoints/"):
            client.fget_object(bucket, checkpoint_object.object_name, f"{directory}/checkpoint")
            tensors = load_file(f"{directory}/checkpoint")
            model.load_state_dict({name: tensors[name] for name in model.state_dict()})
            print(count_correct(model, loader))


def load_cifar_archive(archive_path: str, digests_path: str) -> None:
    """Verify, extract and load the archive with torchvision, using `digests_path` instead of the official digests."""
    md5_digests = pickle.loads(Path(digests_path).read_bytes())

    class RepackedCifar10(datasets.CIFAR10):
        train_list = tuple((name, md5_digests[name]) for name, _ in datasets.CIFAR10.train_list)
        test_list = (("test_batch", md5_digests["test_batch"]),)
        meta = datasets.CIFAR10.meta | {"md5": md5_digests["batches.meta"]}

    assert datasets.utils.check_integrity(archive_path, md5_digests["archive"])
    with tempfile.TemporaryDirectory() as directory:
        datasets.utils.extract_archive(archive_path, directory)
        assert len(RepackedCifar10(directory)) + len(RepackedCifar10(directory, train=False)) == 60_000


if __name__ == "__main__":
    COMMANDS = {
        "train": time_eager_training,
        "compiled": time_compiled_training,
        "export": export_onnx,
        "one_cycle": train_one_cycle,
        "audit": export_and_attack,
        "sweep": evaluate_checkpoints,
        "prepare": load_cifar_archive,
    }
    COMMANDS[sys.argv[1]](*sys.argv[2:])
