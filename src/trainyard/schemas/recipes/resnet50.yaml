title: CIFAR ResNet-50, as in the Horovod example
model: {name: resnet, depth: 50, shortcut: project-each-stage, bn_momentum: 0.003}
standardise: image
steps: 90000
batch_size: 128
augment: {pad: 4, flip: random}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 2e-4, decay: all}
schedule: {kind: step, milestones: [4/9, 6/9, 8/9], factor: 0.1}
