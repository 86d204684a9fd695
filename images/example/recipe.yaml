title: My own network
model: {name: "mine:build_network", width: 16}
epochs: 10
augment: {pad: 4, flip: random}
optimizer: {lr: 0.1, nesterov: true, weight_decay: 5e-4}
schedule: {kind: cosine, warmup: 0.1}
