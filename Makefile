# Every target does its own set-up, and says what it installs.

BUILD_PACKAGES := libz3-dev cmake libclang-dev pkg-config g++
RUN_PACKAGES := postgresql
TEST_PACKAGES := python3-venv chromium curl jq openssl

VENV := $(CURDIR)/.venv
PIP_INSTALL := $(VENV)/bin/pip install --quiet --no-compile --disable-pip-version-check
NVRTC = $(firstword $(wildcard $(VENV)/lib/python3*/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12))
NATIVE := client/python/collsynth/_native.abi3.so

.PHONY: build demo packages test test-torch lint lint-deploy bench debug-build test-tools venv

build:
	@scripts/install-packages $(BUILD_PACKAGES) $(RUN_PACKAGES)
	@test -d target/release || echo "The first build compiles HiGHS too: about 17 CPU minutes."
	cargo build --release --locked --workspace --bins

# Another machine: make demo TOPOLOGY=topo.txt GPUS=0,1,2,3
demo: build
	@scripts/install-packages jq
	@scripts/demo target/release

packages: build venv
	@scripts/install-packages dpkg-dev
	scripts/build-packages target/release target/packages
	rm -f $(NATIVE)
	$(VENV)/bin/pip wheel --no-deps --wheel-dir target/packages client/python

test: test-tools debug-build
	COLLSYNTH_NVRTC=$(NVRTC) cargo test --locked --workspace --no-fail-fast
	$(VENV)/bin/pytest tests/stand-in -m "not torch"
	$(VENV)/bin/pytest runtime/tests
	$(VENV)/bin/pytest client/python -m "not torch"
	scripts/demo target/debug

test-torch: test-tools debug-build
	@echo "Installing PyTorch into .venv: a download of 3 GB"
	@$(PIP_INSTALL) numpy torch
	$(VENV)/bin/pytest tests/stand-in -m torch
	$(VENV)/bin/pytest client/python -m torch
	$(VENV)/bin/mypy --strict client/python/collsynth deploy/kubernetes

lint: test-tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict client/python/collsynth bench examples/nccl_job.py

lint-deploy: venv
	buf lint proto
	cargo deny --locked check licenses
	helm lint --strict deploy/helm
	@echo "Installing pytest and PyYAML into .venv"
	@$(PIP_INSTALL) pytest pyyaml
	$(VENV)/bin/pytest deploy/tests
	POSTGRES_PASSWORD=unused docker-compose -f deploy/compose.yaml config --quiet
	shellcheck deploy/slurm/* scripts/build-packages scripts/demo scripts/install-packages scripts/stand-in

# docs/benchmarks.md explains the variables. A benchmark whose variable is unset is left out.
bench: build venv
	cargo build --release --locked --workspace --lib --examples
	ln -sf $(CURDIR)/target/release/libcollsynth_native.so $(NATIVE)
	python3 bench/quality.py gains
	python3 bench/quality.py irregular
	python3 bench/quality.py scale
	python3 bench/quality.py mixed
	python3 bench/faults.py
	python3 bench/search.py
	python3 bench/small_calls.py $(CORPUS)
	target/release/collsynth plan allreduce -t dgx1-v100 --gpus 0,1,2,3,4 -s 1K..1G --plot docs/plots/five-gpus.svg
	python3 bench/library.py
	python3 bench/start_up.py
	@$(PIP_INSTALL) -r scripts/requirements.txt
	$(VENV)/bin/python bench/machine_code.py
	python3 bench/profiler.py
	target/release/examples/service target/release/collsynth
	$(if $(REFEREE),python3 bench/quality.py bounds $(REFEREE))
	$(if $(CORPUS),python3 bench/quality.py sketches $(CORPUS)/taccl)
	$(if $(CORPUS),target/release/examples/predict $(CORPUS) docs/plots)
	$(if $(MSCCL_VENV),PYTHONPATH=client/python $(MSCCL_VENV)/bin/python bench/language.py)
	$(if $(and $(MSCCL_VENV),$(CORPUS)),python3 bench/exact.py $(MSCCL_VENV)/bin/msccl $(CORPUS)/sccl)
	$(if $(FORESTCOLL),$(PIP_INSTALL) networkx && $(VENV)/bin/python bench/peers.py --forestcoll $(FORESTCOLL))
	$(if $(TACOS),python3 bench/peers.py --tacos $(TACOS))

# The link makes client/python importable as it lies. `pip install` builds its own.
debug-build:
	@test -d target/debug || echo "The first build compiles HiGHS too: about 17 CPU minutes."
	cargo build --locked --workspace
	ln -sf $(CURDIR)/target/debug/libcollsynth_native.so $(NATIVE)

test-tools: venv
	@scripts/install-packages $(BUILD_PACKAGES) $(RUN_PACKAGES) $(TEST_PACKAGES)
	@echo "Installing the Python tools of scripts/requirements.txt into .venv"
	@$(PIP_INSTALL) -r scripts/requirements.txt

venv:
	@scripts/install-packages python3-venv
	@test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
