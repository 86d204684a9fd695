"""Distributed training strategies.

A strategy is a context manager that takes a `Trainer` and a `WorkerGroup`, and yields a function that trains up to the
next synchronization point. When that function returns, every worker holds the same state. When it raises, the state is
unchanged. Checkpointing, validation and resizing rely on these two guarantees only.
"""
