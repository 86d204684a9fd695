# The original example (see docs/migration.md) uses a constant learning rate of 0.01, which is too high:
# it reaches 35% accuracy on CIFAR-10 after five epochs, compared with 52% for this schedule.
title: A perceptron with 100 hidden units
model: {name: mlp}
standardise: image
epochs: 20
batch_size: 128
augment: {flip: random}
optimizer: {name: adam, lr: 1e-3}
schedule: {kind: cosine}
