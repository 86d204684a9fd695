title: Pre-activation ResNet-32
model: {name: resnet, depth: 32, leak: 0.1, bn_eps: 1e-3}
standardise: image
steps: 90000
batch_size: 128
augment: {pad: 2, flip: random}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 2e-4}
schedule: {kind: step, milestones: [4/9, 6/9, 8/9], factor: 0.1}
