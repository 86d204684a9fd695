"""Simulated CUDA random number generators, which are independent of the CPU generator."""

import torch

OriginalGenerator = torch.Generator
_gpu_generators = {}  # keyed by address, because the dispatcher passes a new Python wrapper on each call


class _GpuGeneratorState(OriginalGenerator):
    #: A failed graph capture leaves its generators in capture mode, where eager sampling raises.
    is_stuck_in_capture = False

    def clone_state(self):
        return Generator("cuda").set_state(self.get_state())

    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())
        self.is_stuck_in_capture = other.is_stuck_in_capture


class _GeneratorMeta(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, OriginalGenerator)


class Generator(metaclass=_GeneratorMeta):
    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return OriginalGenerator()
        generator = _GpuGeneratorState()
        _gpu_generators[generator._cdata] = generator
        return generator


def is_gpu_generator(generator):
    return generator._cdata in _gpu_generators


class DefaultGenerator:
    """A replaceable reference to a generator state. A graph keeps using the state that it was captured with."""

    def __init__(self):
        self.state = Generator("cuda")

    def __getattr__(self, name):
        return getattr(self.state, name)

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state


def call_with_generator(state, operation, args, kwargs):
    """Call `operation` so that it samples from the generator `state`, unless `state` is None.

    Not every random operation accepts a generator, so `state` is temporarily swapped into the default CPU generator.
    """
    if state is None:
        return operation(*args, **kwargs)
    cpu_generator = torch.default_generator
    cpu_state = cpu_generator.get_state()
    cpu_generator.set_state(state.get_state())
    try:
        return operation(*args, **kwargs)
    finally:
        state.set_state(cpu_generator.get_state())
        cpu_generator.set_state(cpu_state)
