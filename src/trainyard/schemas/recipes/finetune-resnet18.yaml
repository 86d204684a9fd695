# Do not change these values: stored format 1 runs resume with this recipe.
title: ResNet-18, fine-tuned from ImageNet
model: {name: timm/resnet18.a1_in1k}
init: {weights: pretrained}
resize: 224
epochs: 5
batch_size: 32
augment: {flip: random}
optimizer: {name: adam, lr: 1e-3}
schedule: {kind: cosine, warmup: 0.1}
