"""The training loop and its components.

`loop.py` runs steps, validation and checkpoints. One step is defined in five files:

1. `trainer.py` sequences the step (`Trainer.train_step`).
2. `data_loading/loaders.py` samples and loads each shard of the batch.
3. `optimization/objective.py` computes the loss.
4. `gradients.py` runs the backward pass and sums the gradients across workers.
5. `optimization/flat_optimizer.py` updates the weights.
"""
