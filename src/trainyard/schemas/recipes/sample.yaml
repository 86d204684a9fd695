title: A quick ResNet-8
model: {name: resnet, depth: 8}
steps: 200
batch_size: 64
augment: {pad: 2, pad_mode: reflect, flip: random}
optimizer: {name: sgd, lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {kind: cosine, warmup: 0.1}
checkpoint_every: 50
validate_every: 50
