# Build from the repository's root: make image IMAGE=registry.example.com/team/trainyard:1 [TARGET=cuda]

FROM python:3.14-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# Suppress PyTorch's warning, on every connection, that a pod's IP address has no hostname.
ENV TORCH_CPP_LOG_LEVEL=ERROR
# KFP's launcher puts artifacts under these directories, and before 2.3 it cannot create them as a non-root user.
RUN useradd --uid 1000 --create-home trainyard && install -d -o 1000 -g 0 -m 0775 /minio /s3 /gcs
WORKDIR /home/trainyard

# uv is mounted where it is used, and is not part of the images.
FROM base AS uv
COPY images/uv.txt /tmp/
RUN pip install --target /uv --requirement /tmp/uv.txt

FROM uv AS wheel
COPY pyproject.toml README.md /source/
COPY pipelines /source/pipelines
COPY src /source/src
RUN /uv/bin/uv build --no-cache --wheel --out-dir /wheel /source

FROM base AS libraries
# Compile bytecode at build time, so that pods do not compile it at startup.
ENV UV_INSTALL="/uv/bin/uv pip install --system --no-cache --compile-bytecode"
COPY images/requirements.txt /tmp/
RUN --mount=from=uv,source=/uv,target=/uv $UV_INSTALL --no-deps --requirements /tmp/requirements.txt

FROM libraries AS cuda
# torch.compile builds Triton's launchers with a C compiler, and its CPU kernels with a C++ compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# GKE mounts the NVIDIA driver under /usr/local/nvidia, but does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The compilers derive their default cache paths from the user name and home directory, which a pod's UID may lack.
ENV TORCHINDUCTOR_CACHE_DIR=/tmp/torchinductor TRITON_HOME=/tmp
COPY images/torch-cuda.txt /tmp/
RUN --mount=from=uv,source=/uv,target=/uv $UV_INSTALL --constraints /tmp/requirements.txt --requirements /tmp/torch-cuda.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 1000
CMD ["trainyard", "--help"]

FROM libraries AS cpu
# uv's arguments for the CPU build of PyTorch. Change them to install it from a mirror or from local wheels.
ARG TORCH="--torch-backend cpu -r /tmp/torch-cpu.txt"
COPY images/torch-cpu.txt /tmp/
RUN --mount=from=uv,source=/uv,target=/uv $UV_INSTALL --no-deps $TORCH
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 1000
CMD ["trainyard", "--help"]
