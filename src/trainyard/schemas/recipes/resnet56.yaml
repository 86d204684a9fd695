# The original example (see docs/migration.md) specifies no CIFAR hyperparameters.
# These are the hyperparameters of its MNIST run, with a conventional weight decay.
title: Bottleneck ResNet-56 with cutout, as in the tower framework
model: {name: resnet, depth: 56, block: bottleneck, stem: 64, stride_on: 3x3, shortcut: pool-and-project}
epochs: 100
batch_size: 128
augment: {pad: 4, flip: random, cutout: 16}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {kind: cosine}
