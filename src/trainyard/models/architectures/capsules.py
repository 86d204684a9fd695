"""Matrix capsules with EM routing (Hinton et al., 2018), with Gritzman's corrections (arXiv 1907.00652).

A capsule layer's output has the shape (type, value, image, row, column). The 17 values of a capsule are its 4x4 pose
in column-major order, followed by its activation. The network returns class activations in (0, 1) instead of logits.

Routing tensors have the shape (child, parent type, pose element, position), where `position` flattens the parent's
image, row and column. With `position` innermost, every operation on the votes runs over contiguous memory.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.models.spec import Shape
from trainyard.schemas.settings.base import CommaSeparated, PositiveInteger, Settings

#: Also the minimum variance. Without one, the Gaussian of a parent with a single child would be degenerate.
_EPSILON = 1e-9
_POSE_SIZE = 16
_KERNEL_SIZE = 3
_MIN_IMAGE_SIZE = 13
_MASKED_LOGIT = -1e30  # has probability 0 like -inf, but keeps gradients finite
#: Vote elements per routing chunk: enough to fit the cache of a CPU, or to saturate a GPU.
_VOTES_PER_CHUNK = {"cpu": 2**21, "cuda": 2**26}

Width = Annotated[PositiveInteger, Field(le=512)]


class CapsuleNetworkConfig(Settings):
    widths: Annotated[tuple[Width, Width, Width, Width], CommaSeparated] = (64, 8, 16, 16)
    """The paper's A, B, C and D: the convolution's channel count, then the capsule type count of each layer."""
    iterations: Annotated[PositiveInteger, Field(le=10)] = 3
    """Number of EM routing iterations."""


class CapsuleNetwork(nn.Module):
    config_class = CapsuleNetworkConfig

    def __init__(self, config: CapsuleNetworkConfig, image_shape: Shape, class_count: int) -> None:
        super().__init__()
        if min(image_shape[1:]) < _MIN_IMAGE_SIZE:
            raise InputError(
                f"capsules require a height and width of at least {_MIN_IMAGE_SIZE} pixels, not {image_shape[1:]}"
            )
        channels, primary_types, first_types, second_types = config.widths
        self.bn = nn.BatchNorm2d(image_shape[0], eps=1e-3, affine=False)
        self.conv = _build_conv(image_shape[0], channels, kernel_size=5, stride=2)
        self.poses = _build_conv(channels, primary_types * _POSE_SIZE)
        self.activations = _build_conv(channels, primary_types)
        self.capsules1 = ConvCapsules(primary_types, first_types, config.iterations, stride=2)
        self.capsules2 = ConvCapsules(first_types, second_types, config.iterations, stride=1)
        self.head = ClassCapsules(second_types, class_count, config.iterations)

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv(self.bn(images)).relu()
        with torch.autocast(images.device.type, enabled=False):  # `_EPSILON` underflows in half precision
            features = features.to(self.poses.weight.dtype)
            poses = self.poses(features).unflatten(1, (-1, _POSE_SIZE))
            primary = torch.cat([poses, self.activations(features).sigmoid()[:, :, None]], 2)
            return self.head(self.capsules2(self.capsules1(primary.movedim(0, 2))))[:, _POSE_SIZE, :, 0, 0].T


class _CapsuleLayer(nn.Module):
    """Base class of the routed layers.

    `transforms[i]` stacks the transposed 4x4 matrices that map child type `i` to each parent type.
    """

    def __init__(self, child_type_count: int, type_count: int, iterations: int) -> None:
        super().__init__()
        self.type_count = type_count
        self.iterations = iterations
        self.transforms = nn.Parameter(nn.init.trunc_normal_(torch.empty(child_type_count, type_count * 4, 4)))
        self.beta_a = nn.Parameter(nn.init.trunc_normal_(torch.empty(type_count), -1000, 500, -2000, 0))
        self.beta_v = nn.Parameter(torch.empty(type_count).uniform_(-1, 1) * (3 / type_count) ** 0.5)

    def forward(self, capsules: Tensor) -> Tensor:
        children = self._gather_children(capsules)
        grid_size = capsules.shape[3:]
        # A loop over the batch would make the batch size a constant of the traced graph.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._route_chunk(children, grid_size)
        votes_per_image = children[:, :_POSE_SIZE, 0].numel() * self.type_count
        chunk_size = max(1, _VOTES_PER_CHUNK[capsules.device.type] // votes_per_image)
        return torch.cat([self._route_chunk(chunk, grid_size) for chunk in children.split(chunk_size, 2)], 2)

    def _route_chunk(self, children: Tensor, grid_size: torch.Size) -> Tensor:
        poses, activations = children.flatten(2).split(_POSE_SIZE, 1)
        normalize = functools.partial(
            self._normalize_assignments, grid_size=grid_size, position_shape=children.shape[2:]
        )
        votes = self._compute_votes(poses, grid_size)
        parents = _run_em_routing(votes, activations[:, None], self.beta_a, self.beta_v, normalize, self.iterations)
        return torch.cat(parents, 1).unflatten(2, children.shape[2:])

    def _transform_poses(self, transforms: Tensor, poses: Tensor) -> Tensor:
        """Use one wide matrix product per child, which is many times faster than one 4x4 product per vote."""
        return (transforms @ poses.reshape(len(poses), 4, -1)).view(len(poses), self.type_count, _POSE_SIZE, -1)

    def _gather_children(self, capsules: Tensor) -> Tensor:
        """Return the receptive field of each parent position, as (child, value, image, row, column)."""
        raise NotImplementedError

    def _compute_votes(self, poses: Tensor, grid_size: torch.Size) -> Tensor:
        raise NotImplementedError

    def _normalize_assignments(self, logits: Tensor, grid_size: torch.Size, position_shape: torch.Size) -> Tensor:
        """Convert `logits` (child, parent type, 1, position) to probabilities that sum to 1 over a child's parents."""
        raise NotImplementedError


class ConvCapsules(_CapsuleLayer):
    """A capsule layer with a 3x3 receptive field."""

    def __init__(self, input_type_count: int, type_count: int, iterations: int, stride: int) -> None:
        super().__init__(_KERNEL_SIZE**2 * input_type_count, type_count, iterations)
        self.stride = stride

    def _get_kernel_slices(self, grid_size: torch.Size) -> list[tuple[slice, slice]]:
        """Return the input rows and columns that each kernel offset covers."""
        rows, columns = (
            [slice(offset, size - _KERNEL_SIZE + 1 + offset, self.stride) for offset in range(_KERNEL_SIZE)]
            for size in grid_size
        )
        return list(itertools.product(rows, columns))

    def _gather_children(self, capsules: Tensor) -> Tensor:
        kernel_slices = self._get_kernel_slices(capsules.shape[-2:])
        return torch.cat([capsules[..., rows, columns] for rows, columns in kernel_slices])

    def _compute_votes(self, poses: Tensor, grid_size: torch.Size) -> Tensor:
        return self._transform_poses(self.transforms, poses)

    def _normalize_assignments(self, logits: Tensor, grid_size: torch.Size, position_shape: torch.Size) -> Tensor:
        """Normalize over the parent types and also over all parent positions that receive the child."""
        offset_totals = logits.logsumexp(1, keepdim=True).unflatten(3, position_shape)
        offset_totals = offset_totals.unflatten(0, (_KERNEL_SIZE**2, -1))
        grid_totals = offset_totals.new_full((*offset_totals.shape[:-2], *grid_size), _MASKED_LOGIT)
        for offset, (rows, columns) in enumerate(self._get_kernel_slices(grid_size)):
            grid_totals[offset, ..., rows, columns] = offset_totals[offset]
        return (logits - self._gather_children(grid_totals.logsumexp(0)).flatten(3)).exp()


class ClassCapsules(_CapsuleLayer):
    """A capsule layer over the whole grid. Positions share transforms, so each adds its coordinates to its votes."""

    def _gather_children(self, capsules: Tensor) -> Tensor:
        # torch 2.11 cannot export the equivalent permute and reshape with a dynamic batch size.
        return torch.cat(capsules.flatten(3).unbind(3))[..., None, None]

    def _compute_votes(self, poses: Tensor, grid_size: torch.Size) -> Tensor:
        rows, columns = (
            (torch.arange(size, dtype=poses.dtype, device=poses.device) + 0.5) / size for size in grid_size
        )
        coordinates = poses.new_zeros(*grid_size, len(self.transforms), _POSE_SIZE)
        # Elements 12 and 13 are the first two rows of the pose's last column.
        coordinates[..., 12], coordinates[..., 13] = columns[:, None], rows[:, None, None]
        votes = self._transform_poses(self.transforms.repeat(grid_size[0] * grid_size[1], 1, 1), poses)
        return votes + coordinates.view(-1, 1, _POSE_SIZE, 1)

    def _normalize_assignments(self, logits: Tensor, grid_size: torch.Size, position_shape: torch.Size) -> Tensor:
        return logits.softmax(1)


def _run_em_routing(
    votes: Tensor,
    activations: Tensor,
    beta_a: Tensor,
    beta_v: Tensor,
    normalize_assignments: Callable[[Tensor], Tensor],
    iterations: int,
) -> tuple[Tensor, Tensor]:
    """Return the parents' poses (type, pose element, position) and activations (type, 1, position)."""
    child_count, type_count = votes.shape[:2]
    beta_a = beta_a.view(-1, 1, 1)
    beta_v = beta_v.view(-1, 1, 1)
    assignments = normalize_assignments(torch.zeros_like(activations)) / type_count
    for iteration in range(1, iterations + 1):
        weights = assignments * activations
        total_weight = weights.sum(0)
        mean, variance, distance = _GaussianFit.apply(
            votes, weights / (total_weight + _EPSILON), iteration < iterations
        )
        log_std = variance.log() / 2
        # Divide by the expected total weight per parent, which differs by a factor of 20 between layers.
        cost = 100 * type_count / child_count * total_weight * (beta_v + log_std).sum(1, keepdim=True)
        parent_activations = torch.sigmoid(0.01 * (1 - 0.95**iteration) * (beta_a - cost))
        if iteration < iterations:
            log_normalizer = -(log_std + math.log(2 * math.pi) / 2).sum(1, keepdim=True)
            assignments = normalize_assignments((parent_activations + _EPSILON).log() + log_normalizer - distance / 2)
    return mean, parent_activations


class _GaussianFit(torch.autograd.Function):
    """Fits a Gaussian to each parent's weighted votes, and computes each vote's squared Mahalanobis distance.

    This function contains all operations on vote-sized tensors. Autograd would save two more of them per iteration.
    """

    @staticmethod
    def forward(
        context: Any, votes: Tensor, weights: Tensor, needs_distance: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        mean = (votes * weights).sum(0)
        squares = (votes - mean).square_()
        variance = (squares * weights).sum(0) + _EPSILON
        context.set_materialize_grads(False)
        context.save_for_backward(votes, weights, mean, variance)
        return mean, variance, squares.mul_(1 / variance).sum(2, keepdim=True) if needs_distance else None

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        context: Any, grad_mean: Tensor | None, grad_variance: Tensor, grad_distance: Tensor | None
    ) -> tuple[Tensor, Tensor, None]:
        votes, weights, mean, variance = context.saved_tensors
        offsets = votes - mean
        squares = offsets.square()
        if grad_distance is None:
            grad_votes = offsets.mul_(weights).mul_(2 * grad_variance)
        else:
            grad_variance = grad_variance - (squares * grad_distance).sum(0) / variance / variance
            grad_votes = offsets.mul_((weights * (2 * grad_variance)).addcmul_(grad_distance, 2 / variance))
        grad_mean = (0 if grad_mean is None else grad_mean) - grad_votes.sum(0)
        grad_weights = squares.mul_(grad_variance).addcmul_(votes, grad_mean).sum(2, keepdim=True)
        return grad_votes.addcmul_(weights, grad_mean), grad_weights.sum_to_size(weights.shape), None


def _build_conv(in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> nn.Conv2d:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
    nn.init.xavier_uniform_(convolution.weight)
    assert convolution.bias is not None
    nn.init.trunc_normal_(convolution.bias, std=0.01, a=-0.02, b=0.02)
    return convolution
