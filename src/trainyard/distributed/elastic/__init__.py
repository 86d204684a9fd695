"""The coordinator, the worker processes and the protocol between them."""
