"""Export to ONNX and import from it preserve common operators, with the PyTorch model as the oracle."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from trainyard.models.export import formats
from trainyard.models.loading.onnx_model import OnnxModel


class ParallelBranches(nn.Module):
    """Applies every branch to the same input, and concatenates the flattened outputs."""

    def __init__(self, *branches):
        super().__init__()
        self.branches = branches
        self.layers = nn.ModuleList(branch for branch in branches if isinstance(branch, nn.Module))

    def forward(self, pixels):
        return torch.cat([branch(pixels.clone()).flatten(1) for branch in self.branches], 1)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 4))
        self.norm = nn.LayerNorm(4)
        self.project = nn.Linear(4, 12)

    def forward(self, x):
        tokens = torch.cat([self.token.cos().expand(x.shape[0], -1, -1), x.flatten(2).transpose(1, 2)], 1)
        heads = self.project(self.norm(tokens)).reshape(x.shape[0], -1, 3, 2, 2).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind(0)
        manual_attention = (query @ key.transpose(-2, -1)).softmax(-1) @ value
        return functional.scaled_dot_product_attention(query, key, value)[:, :, 0] + manual_attention[:, :, -1]


def build_random_batch_norm(**options):
    norm = nn.BatchNorm2d(4, eps=0.1, **options)
    for tensor in [*norm.parameters(), norm.running_mean, norm.running_var]:
        tensor.detach().uniform_(0.5, 2)
    return norm


OPERATOR_GROUPS = {
    "layers": lambda: [
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
        nn.Conv2d(4, 2, 1, bias=False),
        nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(288, 3), nn.LogSoftmax(1)),
        nn.Linear(8, 2, bias=False),
        nn.LayerNorm((9, 8), elementwise_affine=False),
        build_random_batch_norm(),
        build_random_batch_norm(affine=False),
        SelfAttention(),
    ],
    "spatial": lambda: [
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 1, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, 2)),
        lambda x: functional.interpolate(x, (13, 13), mode="bilinear"),
        lambda x: functional.interpolate(x, (5, 5), mode="bilinear", antialias=True),
        lambda x: functional.pad(x, (1, 2, 0, 3, 2, 0), value=0.5),
    ],
    "activations": lambda: [
        *(
            activation_class(inplace=True)
            for activation_class in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Hardsigmoid)
        ),
        *(nn.LeakyReLU(0.2), nn.Hardtanh(-2, 3), nn.GELU(), nn.GELU("tanh"), nn.Sigmoid(), nn.Tanh()),
    ],
    "arithmetic": lambda: [
        lambda x: (x.square() + 1e-8).rsqrt().clamp(max=3) / 2 - (x**2).sqrt().clamp(min=1),
        lambda x: x.mean((2, 3), keepdim=True) * x.sum(1).unsqueeze(1) + x.amax((1, 2, 3), keepdim=True),
        lambda x: torch.cat([*x.chunk(2, 2)[::-1], *x.split([2, 7], 2)], 2)[:, 1::2, :-1],
        lambda x: (2 * x).relu_().add_(x).relu_(),
        lambda x: x.flip(1, 3) + x.repeat(1, 1, 2, 1)[:, :, 1:10] + x.sin().sign() * x.amin(1, keepdim=True).cos(),
        lambda x: x.where((x >= 1) & ~(x <= 2) | (x < -3), x.gather(1, x.argmax(1, keepdim=True))),
        lambda x: x.slice_scatter(x[:, 2:].exp(), 1, 0, 2).select_scatter(x.logsumexp(1), 1, 3),
        lambda x: x.scatter(1, x.argmax(1, keepdim=True), x[:, :1]) + torch.arange(x.shape[0]).view(-1, 1, 1, 1),
        lambda x: torch.linspace(0, 1, 256)[((8 * x.abs()).byte() & 62).long()] + ((8 * x.abs()).byte() >> 1),
    ],
}


def export_to_onnx(*branches):
    model = ParallelBranches(*branches).eval()
    return model, formats.convert_to_onnx(formats.trace_model(model, torch.zeros(2, 4, 9, 8))).SerializeToString()


@pytest.mark.parametrize("group", OPERATOR_GROUPS)
def test_operators_match_pytorch_and_provide_gradients_after_onnx_round_trip(group):
    torch.manual_seed(0)
    model, content = export_to_onnx(*OPERATOR_GROUPS[group]())
    for batch_size in (1, 5):
        pixels = 4 * torch.randn(batch_size, 4, 9, 8)
        torch.testing.assert_close(formats.load_onnx(content)(pixels), model(pixels), atol=1e-4, rtol=1e-4)
    assert OnnxModel(content, "model.onnx")(pixels.requires_grad_())[0].requires_grad
