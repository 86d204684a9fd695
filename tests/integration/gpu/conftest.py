from tests.fakes.gpu.install import gpu  # noqa: F401 - a fixture
