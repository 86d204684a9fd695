extends: speedrun
title: Quick, a narrower speedrun for CPUs
model: {widths: [64, 128, 128]}
epochs: 4
batch_size: 500
shrink_batch: true
optimizer: {lr: 0.12}
tta: false
