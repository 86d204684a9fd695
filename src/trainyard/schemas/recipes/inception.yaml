# The original example (see docs/migration.md) read its batch size, learning rate and run length from its platform.
title: Inception v3, fine-tuned at 299 pixels
model: {name: timm/inception_v3.tf_in1k}
init: {weights: pretrained}
crop: 0.875
resize: 299
mean: 0.5
std: 0.5
epochs: 10
batch_size: 32
augment: {area: 0.1, flip: random, brightness: 32/255, saturation: 0.5}
optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
schedule: {kind: cosine, warmup: 0.05}
