extends: resnet32
title: Bottleneck ResNet-164
model: {depth: 164, block: bottleneck, shortcut: project}
