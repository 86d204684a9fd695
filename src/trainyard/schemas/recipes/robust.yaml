# Needs a GPU. The hyperparameters are not tuned. docs/performance.md has the results of one full run on an H100.
title: Robust ResNet-18, N-FGSM at 8/255
model: {name: resnet, depth: 18, stages: 4, width: 4, stem: 64, shortcut: project}
epochs: 90
batch_size: 256
augment: {pad: 4, flip: random}
adversary: {method: nfgsm, norm: linf, epsilon: 8/255}
label_smoothing: 0.2
weight_average: 0.1
optimizer: {name: sgd, lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {kind: linear, warmup: 0.2}
