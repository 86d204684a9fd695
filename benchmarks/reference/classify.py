"""Classifies an image directory with an exported program, in the style of PyTorch's tutorials. Prints class indices."""

import sys

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

if __name__ == "__main__":
    model = torch.export.load(f"{sys.argv[1]}/model.pt2").module()
    with torch.inference_mode():
        for images, _ in DataLoader(datasets.ImageFolder(sys.argv[2], transforms.ToTensor()), 100):
            print(*model(images).argmax(1).tolist())
