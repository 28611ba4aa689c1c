PYTHON ?= python3
BIN := .venv/bin
LOCK := uv pip compile pyproject.toml --python-version 3.11 --no-header --no-annotate -q
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-oldest lint bench soak fuzz lock

install: .venv/installed

# pip compiles bytecode as it installs, which halves the time to import TensorFlow.
.venv/installed: requirements.lock pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	$(BIN)/python -m compileall -q serving deployments
	touch $@

demo: install
	@$(BIN)/python examples/demo.py build/demo

test: install build/clients/installed
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The loaders and the conformance kit, on the oldest TensorFlow that is supported, with forests.
test-oldest: build/oldest/installed
	build/oldest/bin/pytest -n 2 --dist loadfile -m "not newest" tests/serving/loaders tests/e2e/test_conformance.py $(ARGS)

build/oldest/installed: tests/oldest.lock pyproject.toml
	$(PYTHON) -m venv build/oldest
	build/oldest/bin/pip install --quiet --no-deps -r tests/oldest.lock
	build/oldest/bin/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

# Triton's and KServe's clients need other versions of packages than the server does.
build/clients/installed: tests/clients.lock
	$(PYTHON) -m venv build/clients
	build/clients/bin/pip install --quiet --no-deps -r tests/clients.lock
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m benchmarks.servers build/bench $(ARGS)
	$(BIN)/python -m benchmarks.features build/bench
	$(BIN)/python -m benchmarks.operations build/bench
	$(BIN)/python -m benchmarks.many build/bench

soak: install
	SOAK_SECONDS=$(or $(SECONDS),1200) $(BIN)/pytest -s --timeout=0 tests/e2e/test_soak.py

fuzz: install
	$(BIN)/pip install --quiet atheris
	for target in rest grpc open_inference files config; do $(BIN)/python -m tests.fuzz $$target -max_total_time=$(or $(SECONDS),180) || exit; done
	FUZZ_SECONDS=$(or $(SECONDS),180) $(BIN)/pytest -s --timeout=0 tests/serving/gateway/test_access.py -k no_sequence

lock:
	$(LOCK) $(addprefix --extra=,s3 gcs azure text onnx otel dev) --universal -o requirements.lock
	$(LOCK) tests/oldest.in --extra=text --extra=forests -o tests/oldest.lock
	$(subst pyproject.toml,tests/clients.in,$(LOCK)) -o tests/clients.lock
