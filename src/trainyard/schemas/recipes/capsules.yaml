title: Matrix capsules with EM routing
model: {name: capsules, iterations: 2}
standardise: image
steps: 500000
batch_size: 64
seed: 1234
precision: fp32
augment: {pad: 4, flip: random}
loss: spread
optimizer: {name: adam, lr: 3e-3}
# Equivalent to a decay factor of 0.96 every 20,000 steps.
schedule: {kind: exponential, factor: 0.36}
