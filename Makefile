PYTHON ?= python3
VENV ?= .venv
TARGET ?= cpu
DOCKER ?= docker
export TRAINYARD_TOOLS ?= $(CURDIR)/.tools
export PATH := $(abspath $(VENV))/bin:$(TRAINYARD_TOOLS)/stores/bin:$(PATH)

# PYTHON may be any version, since it only installs uv. uv finds PYTHON_VERSION on this machine, or downloads it.
PYTHON_VERSION := $(shell cat .python-version)
UV := $(TRAINYARD_TOOLS)/uv/bin/uv
PINS := images/requirements.txt images/torch-cuda.txt tests/requirements.txt

.PHONY: demo test test-slow test-cluster test-kubeflow test-gpu soak lint pipelines bench image push install pins stores triton

demo: install
	$(VENV)/bin/trainyard run dataset=sample recipe=sample

# Many tests wait for servers and subprocesses, so one more process than cores keeps the cores busy. In collection order,
# the long integration tests start first.
PARALLEL := --numprocesses=$$(($$(getconf _NPROCESSORS_ONLN) + 1)) --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

test: install stores triton
	$(VENV)/bin/pytest $(PARALLEL) -m "not slow"

test-slow: install stores
	$(VENV)/bin/pytest $(PARALLEL) -m slow

test-cluster: install
	$(VENV)/bin/python -m tests.e2e.cluster.sandbox pytest tests/e2e/cluster/test_cluster_pipelines.py

# Runs the conformance suite on a Kubeflow installation. docs/kubeflow.md lists the optional settings.
test-kubeflow: install
	TRAINYARD_TEST_KUBECONFIG=$(or $(KUBECONFIG),$(HOME)/.kube/config) \
	TRAINYARD_TEST_ENDPOINT=$(or $(ENDPOINT),$(error set ENDPOINT to the address of Kubeflow Pipelines)) \
	TRAINYARD_TEST_IMAGE=$(or $(IMAGE),$(error set IMAGE=registry/name:tag)) \
	TRAINYARD_TEST_NAMESPACE=$(or $(NAMESPACE),kubeflow) TRAINYARD_TEST_TOKEN="$$KF_PIPELINES_TOKEN" \
	$(VENV)/bin/pytest --verbose --numprocesses=$(or $(AT_ONCE),3) --dist=worksteal tests/e2e/conformance $(OPTIONS)

test-gpu: install
	$(VENV)/bin/pytest --capture=no tests/e2e/gpu

soak: install stores
	TRAINYARD_SOAK_FAULTS=1000 $(VENV)/bin/pytest --capture=no tests/e2e/soak

lint: install
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

pipelines: install
	$(VENV)/bin/python -m pipelines.generate
	$(VENV)/bin/python -m docs.reference

bench: install
	$(VENV)/bin/python -m benchmarks $(or $(CIFAR),$(error set CIFAR to a folder with CIFAR-10's batches)) $(ONLY)

image:
	$(DOCKER) build --file images/Dockerfile --target $(TARGET) --tag $(or $(IMAGE),$(error set IMAGE=registry/name:tag)) .

push:
	$(DOCKER) push $(or $(IMAGE),$(error set IMAGE=registry/name:tag))

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(PINS) $(VENV)/bin/python$(PYTHON_VERSION) | $(UV)
	$(UV) pip install --python $(VENV) --compile-bytecode $(addprefix --constraints ,$(PINS)) --editable '.[dev]'
	touch $@

# Recreates VENV if its Python version is not PYTHON_VERSION.
$(VENV)/bin/python$(PYTHON_VERSION): | $(UV)
	$(UV) venv --clear $(VENV)
	test -x $@

$(UV): images/uv.txt
	$(PYTHON) -m venv --clear $(TRAINYARD_TOOLS)/uv
	$(TRAINYARD_TOOLS)/uv/bin/python -m pip install --quiet --requirement images/uv.txt
	touch $@

pins: $(UV)
	images/update-pins.sh $(UV)

# The storage tests start real servers, and are skipped if the servers are not installed.
stores:
	@if command -v micromamba >/dev/null && ! test -x $(TRAINYARD_TOOLS)/stores/bin/weed; then \
		micromamba create --yes --quiet --prefix $(TRAINYARD_TOOLS)/stores --channel conda-forge minio-server seaweedfs; fi

# NVIDIA's server and client, which are built only for Linux on x86-64. The server's Python backend needs NumPy 1, and
# therefore Python 3.12. The Triton tests are skipped without micromamba, or on another platform.
TRITON := $(TRAINYARD_TOOLS)/triton-3.12
triton: $(UV)
	@if command -v micromamba >/dev/null && test "$$(uname -sm)" = "Linux x86_64"; then \
		{ test -x $(TRITON)/bin/python || micromamba create --yes --quiet --prefix $(TRITON) --channel conda-forge python=3.12; } && \
		$(UV) pip install --python $(TRITON)/bin/python --quiet --no-deps --requirements tests/fixtures/triton-requirements.txt; fi
