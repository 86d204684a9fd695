extends: resnet32
title: ResNet-32 with local SGD, as in the Ray example
strategy: {name: local-sgd, period: 10}
