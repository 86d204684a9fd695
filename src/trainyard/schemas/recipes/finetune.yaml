# No key refers to a layer name, so `model` can be overridden with any pretrained network.
title: DINOv2 ViT-S, fine-tuned
model: {name: timm/vit_small_patch14_dinov2.lvd142m}
init: {weights: pretrained, head: probe}
resize: 168
freeze_share: 2/3
freeze_statistics: true
epochs: 1
epochs_at: 1000
batch_size: 32
augment: {area: 0.7, flip: random}
balance: scores
optimizer: {name: adamw, lr: 1.5e-5, weight_decay: 0.05}
clip_norm: 1
schedule: {kind: cosine, warmup: 0.25}
checkpoint_every: 1 epoch
validate_every: 1 epoch
