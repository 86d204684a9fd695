# The method and hyperparameters are from Keller Jordan's cifar10-airbench (arXiv 2404.00498).
title: Speedrun, a wide, shallow network
model: {name: speednet}
epochs: 8
batch_size: 2000
shrink_batch: true
train_on: all
augment: {pad: 2, pad_mode: reflect, flip: alternate}
label_smoothing: 0.2
optimizer:
  name: muon
  lr: 0.24
  momentum: 0.6
  nesterov: true
  groups:
    whitening: {match: "*.whiten.bias", lr: 0.053, lr_per_image: true, momentum: 0.85, nesterov: true, weight_decay: 3.8e-5, until: 3/8}
    biases: {match: "*.bias", lr: 0.053, lr_per_image: true, momentum: 0.85, nesterov: true, weight_decay: 3.8e-5}
    head: {match: "*.head.weight", lr: 0.67, lr_per_image: true, momentum: 0.85, nesterov: true, weight_decay: 3e-6}
schedule: {kind: linear}
checkpoint_every: 2 epochs
tta: true
