extends: resnet32
title: Wide ResNet 28-10
# The depth of 28 in the name includes two shortcut convolutions, which `depth` does not count.
model: {depth: 26, width: 10}
batch_size: 64
