extends: capsules-smallnorb
title: The capsule papers' baseline CNN for smallNORB
model: {name: cnn}
precision: auto
loss: cross-entropy
optimizer: {weight_decay: 5e-4}
