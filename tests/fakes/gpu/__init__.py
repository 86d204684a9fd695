"""A CUDA GPU simulated on the CPU, which computes real values.

Each storage is labeled with its simulated device, and a CUDA graph is a recorded list of ATen calls. The simulator
raises where CUDA would, and counts host-device synchronizations. It does not model kernels, stream ordering or NCCL.
The entry points are in `tests.fakes.gpu.install`.
"""
