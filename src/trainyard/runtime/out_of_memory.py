"""Detects GPU out-of-memory errors, and recovers from them by reducing the batch size."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from trainyard.errors import TrainyardError

log = logging.getLogger(__name__)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether a GPU allocation failed. cuDNN and cuBLAS allocate outside PyTorch, and report `ALLOC_FAILED`."""
    return isinstance(error, torch.OutOfMemoryError) or "ALLOC_FAILED" in str(error)


@contextmanager
def translate_out_of_memory_error(subject: str, remedy: str) -> Iterator[None]:
    """Raise `TrainyardError` for an out-of-memory error that a smaller batch would not prevent.

    The message names `subject`, which is what did not fit, and suggests `remedy`.
    """
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise TrainyardError(f"the GPU has insufficient memory for {subject}: {remedy}, or --device cpu") from None


class AdaptiveBatchSize:
    """A batch size, `image_count`, that is halved after each out-of-memory error and never grows again."""

    def __init__(self, image_count: int) -> None:
        self.image_count = image_count

    def map_batches[Result](self, process_batch: Callable[[slice], Result], row_count: int) -> list[Result]:
        """Call the given function on consecutive slices that cover all rows, and return its results in order.

        A batch that runs out of memory is retried at half its size.
        """
        results: list[Result] = []
        start = 0
        while start < row_count:
            rows = slice(start, min(start + self.image_count, row_count))
            try:
                results.append(process_batch(rows))
                start = rows.stop
            except RuntimeError as error:
                self.halve_on_out_of_memory(rows.stop - rows.start, error)
        return results

    def halve_on_out_of_memory(self, failed_batch_size: int, error: RuntimeError) -> None:
        """Set `image_count` to half the size of the batch that raised `error`.

        Re-raise `error` if it is not an out-of-memory error. Raise `TrainyardError` if the batch had only one image.
        """
        if not is_out_of_memory(error):
            raise error
        if failed_batch_size <= 1:
            raise TrainyardError(
                f"the GPU has insufficient memory for even one image ({str(error).partition('. ')[0]}): "
                "stop other processes on the GPU, use a larger GPU, or pass --device cpu"
            ) from None
        self.image_count = failed_batch_size // 2
        log.info(
            "a batch of %d images exceeds the GPU's memory; reducing the batch size to %d",
            failed_batch_size,
            self.image_count,
        )
