"""Streams batches from storage, so that memory use does not depend on the size of the dataset."""

import functools
import json
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from trainyard.data.prepared_dataset import DataFile, PreparedDataset
from trainyard.data.source import IndexArray, PixelArray
from trainyard.errors import TrainyardError
from trainyard.training.data_loading.loaders import RandomStream, StagingDataLoader
from trainyard.training.plan import TrainingPlan
from trainyard.training.rpc import RpcAddress, RpcConnection, RpcServer
from trainyard.training.worker_group import MembershipChangedError, WorkerGroup

#: The number of files whose images are shuffled together. `prepare` has already shuffled the images across files.
FILES_PER_WINDOW = 4
_LABEL_BYTES = 8
_RPC_ELEMENT_BYTES = 4  # an RPC payload is an fp32 tensor


class StreamingDataLoader(StagingDataLoader):
    """Visits the files in a random order per epoch, one shuffle window at a time, and prefetches the next window."""

    def __init__(self, dataset: PreparedDataset, plan: TrainingPlan, device: torch.device) -> None:
        self._dataset = dataset
        self._splits = plan.training_splits
        files = [file for split in plan.training_splits for file in dataset.list_files(split)]
        # The training images may end before the last file, or within it.
        self._file_offsets = np.unique(np.cumsum([0, *(len(file.rows) for file in files)]).clip(max=plan.image_count))
        self._files = files[: len(self._file_offsets) - 1]
        self._get_epoch_windows = functools.lru_cache(3)(self._sample_epoch_windows)
        # Workers are at most two batches apart, and each prefetches one window.
        cache_capacity = math.ceil(2 * plan.recipe.batch_size / len(self._files[0].rows)) + 3 * FILES_PER_WINDOW
        self._peer_cache = PeerFileCache(dataset, self._files, cache_capacity)
        self._prefetch_pool = ThreadPoolExecutor(2, "prefetch")
        self._file_futures: dict[int, Future[tuple[PixelArray, IndexArray]]] = {}
        super().__init__(plan.image_count, plan, device)

    @functools.cached_property
    def labels(self) -> IndexArray:
        return self._dataset.read_labels(*self._splits)[: self._image_count]

    def iter_chunks(self, image_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in self._dataset.iter_chunks("train", stop=image_count):
            yield torch.from_numpy(images), torch.from_numpy(labels)

    def share_files_with(self, group: WorkerGroup) -> AbstractContextManager[None]:
        return self._peer_cache.connect_to_peers(group)

    def _fetch_images(self, indices: IndexArray, start: int) -> tuple[PixelArray, IndexArray]:
        file_indices = np.searchsorted(self._file_offsets, indices, "right") - 1
        self._prefetch_windows(start, start + len(indices))
        images = np.empty((len(indices), *self._device_images.shape[1:]), np.uint8)
        labels = np.empty(len(indices), np.int64)
        for file_index in np.unique(file_indices).tolist():
            file_images, file_labels = self._file_futures[file_index].result()
            mask = file_indices == file_index
            rows = indices[mask] - self._file_offsets[file_index]
            images[mask], labels[mask] = file_images[rows], file_labels[rows]
        return images, labels

    def _prefetch_windows(self, start: int, stop: int) -> None:
        """Request the windows of these positions and the next window. Evict all others but the previous window."""
        first_window = self._find_window_index(start)
        last_window = self._find_window_index(stop - 1)
        required = [file for window in range(first_window, last_window + 2) for file in self._get_window_files(window)]
        retained = {*required, *self._get_window_files(max(first_window - 1, 0))}
        self._file_futures = {index: future for index, future in self._file_futures.items() if index in retained}
        for file_index in required:
            if file_index not in self._file_futures:
                self._file_futures[file_index] = self._prefetch_pool.submit(self._peer_cache.read_file, file_index)

    def _find_window_index(self, position: int) -> int:
        """Return the index of the window that contains `position`. Window indices continue across epochs."""
        epoch, position_in_epoch = divmod(position, self._image_count)
        windows, end_positions = self._get_epoch_windows(epoch)
        return epoch * len(windows) + int(np.searchsorted(end_positions, position_in_epoch, "right"))

    def _get_window_files(self, window_index: int) -> list[int]:
        epoch, index_in_epoch = divmod(window_index, math.ceil(len(self._files) / FILES_PER_WINDOW))
        windows, _ = self._get_epoch_windows(epoch)
        return windows[index_in_epoch]

    def _sample_epoch_windows(self, epoch: int) -> tuple[list[list[int]], IndexArray]:
        """Return the file indices of each window, and the position in `epoch` at which each window ends."""
        rng = np.random.default_rng([self._seed, RandomStream.FILE_ORDER, epoch])
        file_order = rng.permutation(len(self._files)).tolist()
        windows = [
            file_order[start : start + FILES_PER_WINDOW] for start in range(0, len(file_order), FILES_PER_WINDOW)
        ]
        samples_per_file = np.add.reduceat(self._compute_repeat_counts(epoch), self._file_offsets[:-1])
        return windows, np.cumsum([samples_per_file[window].sum() for window in windows])

    def _shuffle_indices(self, rng: np.random.Generator, epoch: int) -> IndexArray:
        repeat_counts = self._compute_repeat_counts(epoch)
        windows, _ = self._get_epoch_windows(epoch)
        shuffled_windows = []
        for window in windows:
            indices = np.concatenate([np.arange(*self._file_offsets[file : file + 2]) for file in window])
            shuffled_windows.append(rng.permutation(indices.repeat(repeat_counts[indices])))
        return np.concatenate(shuffled_windows)


class PeerFileCache:
    """Lets a worker group read each file from storage only once: one worker owns the file and serves the others.

    `capacity` is the maximum number of files that the whole group uses at the same time.
    """

    def __init__(self, dataset: PreparedDataset, files: list[DataFile], capacity: int) -> None:
        self._dataset = dataset
        self._files = files
        self._capacity = capacity
        self._fetch_from_owner: Callable[[int], Tensor | None] | None = None

    def read_file(self, file_index: int) -> tuple[PixelArray, IndexArray]:
        """Return a file's images and labels. If the owner fails, read from storage, which reports any lasting error."""
        file = self._files[file_index]
        fetch_from_owner = self._fetch_from_owner  # read once, since another thread may reset the attribute
        payload = fetch_from_owner(file_index) if fetch_from_owner else None
        if payload is None:
            return self._dataset.read_file(file)
        shape = (len(file.rows), *self._dataset.metadata.image_shape)
        labels, images = np.split(payload.numpy().view(np.uint8), [_LABEL_BYTES * len(file.rows)])
        return images[: math.prod(shape)].reshape(shape), labels.view(np.int64)

    @contextmanager
    def connect_to_peers(self, group: WorkerGroup) -> Iterator[None]:
        """Within the context, serve this worker's files to `group`, and request all other files from their owners."""
        if group.world_size == 1:
            yield
            return
        lock = threading.Lock()
        pool = ThreadPoolExecutor(2, "peer-cache")  # the threads exit when the pool is garbage collected
        start_read = functools.lru_cache(self._capacity)(lambda index: pool.submit(self._encode_file, index))

        def read_local_file(file_index: int) -> Tensor | None:
            with lock:  # concurrent requests for a file must share one read
                future = start_read(file_index)
            return future.result()

        with closing(RpcServer(group.get_host_address(), {"read_file": read_local_file})) as server:
            local_address = json.dumps(server.address).encode()
            addresses = [
                RpcAddress(*json.loads(group.broadcast(local_address if rank == group.rank else b"", rank)))
                for rank in range(group.world_size)
            ]

            def fetch_from_owner(file_index: int) -> Tensor | None:
                owner_rank = file_index % group.world_size
                if owner_rank == group.rank:
                    return read_local_file(file_index)
                return _request_file(addresses[owner_rank], file_index, group)

            self._fetch_from_owner = fetch_from_owner
            try:
                yield
            finally:
                self._fetch_from_owner = None

    def _encode_file(self, file_index: int) -> Tensor | None:
        """Return the file's label and image bytes as an RPC payload, or None if the read fails."""
        try:
            images, labels = self._dataset.read_file(self._files[file_index])
        except TrainyardError:
            return None
        padding = np.zeros(-images.size % _RPC_ELEMENT_BYTES, np.uint8)
        return torch.from_numpy(np.concatenate([labels.view(np.uint8), images.ravel(), padding]).view(np.float32))


def _request_file(owner_address: RpcAddress, file_index: int, group: WorkerGroup) -> Tensor | None:
    try:
        with closing(RpcConnection.connect(owner_address, group.raise_if_interrupted)) as connection:
            connection.send(["read_file", file_index])
            payload = connection.receive().tensor
    except (MembershipChangedError, TrainyardError):
        return None
    return payload if len(payload) else None
