"""Built-in architectures, the timm and torchvision model zoos, and the model builder."""
