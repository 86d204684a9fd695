extends: resnet50
title: CIFAR ResNet-50 with two parameter servers
strategy: {name: sync-servers, servers: 2}
