# docs/finetuning.md maps these keys to the flags of timm's train.py.
title: ResNet-18 from scratch, in timm's usual style
model: {name: timm/resnet18}
epochs: 100
batch_size: 128
augment: {area: 0.35, flip: random, randaugment: 9, erase: 0.25, mixup: 0.2, cutmix: 1}
label_smoothing: 0.1
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
clip_norm: 1
schedule: {kind: cosine, warmup: 0.05}
weight_average: 0.02
