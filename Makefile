PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
ifneq ($(MAKECMDGOALS),test-gpu)
export PATH := $(BIN):$(PATH)
endif

JOBS := $(shell nproc)
NATIVE := $(shell find native benchmarks tests -name '*.cpp' -o -name '*.h')
# Compilers differ in their warnings, so only CI fails on them.
WERROR := $(if $(CI),ON,OFF)
HAS_DOCTEST = $(shell $(CXX) -E -xc++ -include doctest/doctest.h /dev/null >/dev/null 2>&1 && echo yes)

.PHONY: demo test test-quick test-native test-gpu test-installs test-clusters test-stack test-engines sanitize lint format page dashboards bench soak

demo: $(VENV)/.installed
	otelprof run -- python examples/train_gpt.py
	otelprof report

# CI has run the native tests under the sanitizers already, and has time for the long jobs.
test: $(VENV)/.dev
ifdef CI
	pytest -n 3 --dist worksteal
else
	$(if $(HAS_DOCTEST),$(MAKE) test-native,@echo "The native tests are skipped: they need doctest.")
	pytest -n 3 --dist worksteal -m "not long"
endif

test-quick: $(VENV)/.dev
	pytest -q -n 3 --dist worksteal -m "not job and not slow and not long"

test-native: $(VENV)/.torch
	$(call native_tests,plain,)

# Downloads several builds of torch. PYTHONS names other interpreters to try.
test-installs: $(VENV)/.dev
	PYTHONS="$(PYTHONS)" pytest -v tests/installs

# Needs root, Slurm and Open MPI. They and Ray listen on every interface, so they get a network with only loopback.
# Slurm resolves no name unless that has a second address.
test-clusters: $(VENV)/.dev
	pip install --quiet 'ray[train]==2.61.0'
	unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && pytest -v tests/clusters'

# Needs Go, Prometheus and Alertmanager. Building the other two takes about ten minutes, once.
test-stack: $(VENV)/.dev .tools/bin/otelcol .tools/bin/jaeger
	CI=true pytest -v -s tests/stack

.tools/bin/otelcol: tests/stack/builder.yml
	$(call go_tool,go.opentelemetry.io/collector/cmd/builder@v0.165.0) && go tool builder --config $(abspath $<)
	install -D build/go/otelcol/collector/otelcol $@

# This is Jaeger 2.12, whose Go module keeps the numbers of Jaeger 1.
.tools/bin/jaeger:
	$(call go_tool,github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0) && go build -o $(abspath $@) github.com/jaegertracing/jaeger/cmd/jaeger

# Downloads the latest vLLM and SGLang, without their dependencies.
test-engines: $(VENV)/.dev
	rm -rf build/engines
	pip download --quiet --no-deps --only-binary :all: --dest build/engines vllm sglang torchtitan
	WHEELS=build/engines pytest -v tests/engines

# Installs nothing: it takes the torch and otelprof of `python3`. At the root, the checkout would shadow those.
test-gpu:
	cd tests && $(PYTHON) -m hardware $(CHECKS)

# The tests that are left out of the second run have one thread, and are slow there.
sanitize: $(VENV)/.torch
	$(call native_tests,address,address$(comma)undefined)
	$(call native_tests,thread,thread) --source-file-exclude="*parser_test*,*device_clock_test*,*tree_test*,*diagnose_test*,*schedule_test*,*inference_test*"

lint: $(VENV)/.dev page/node_modules
	cd page && npm run --silent lint && node build.js ../build/page
	diff --recursive --brief build/page otelprof/views/report/bundle || { echo "Run make page"; false; }
	ruff check
	ruff format --check
	mypy
	lint-imports --no-cache
	clang-format --dry-run --Werror $(NATIVE)
	ls build/python/CMakeFiles/*/Unity/*.cxx native/python/layout.cpp | \
	  xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/python
	ls native/probe/*.cpp | xargs -P $(JOBS) -I FILE clang-tidy --quiet FILE -- -std=c++20 -DNDEBUG -DOTELPROF_DISTRIBUTED -Wall -Wextra \
	  -isystem "$$(python -c 'import torch; print(torch.__path__[0])')/include"

format: $(VENV)/.dev page/node_modules
	cd page && npm run --silent format
	ruff check --fix-only
	ruff format
	clang-format -i $(NATIVE)

page: page/node_modules
	cd page && npm run --silent build

page/node_modules: page/package-lock.json
	cd page && npm ci --silent
	touch $@

dashboards: $(VENV)/.dev
	python deploy/grafana/generate.py

bench: $(VENV)/.installed
	python -m benchmarks $(BENCH)

soak: $(VENV)/.installed
	python -m benchmarks.soak

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 numpy cmake ninja pybind11 scikit-build-core
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml CMakeLists.txt $(filter-out native/tests/% tests/%,$(NATIVE))
	$(BIN)/pip install --quiet --no-build-isolation --editable . \
	  -Cbuild-dir=build/python -Cinstall.strip=false -Ccmake.define.OTELPROF_WERROR=$(WERROR)
	touch $@

$(VENV)/.dev: requirements-dev.txt | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

go_tool = rm -rf build/go/$(@F) && mkdir -p build/go/$(@F) && cd build/go/$(@F) && go mod init tools && go get -tool $(1)

comma := ,
# Newer kernels place memory where older ThreadSanitizers do not expect it, hence setarch.
define native_tests
cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DCMAKE_CXX_FLAGS=-O0 -DOTELPROF_SANITIZE=$(2) -DOTELPROF_WERROR=$(WERROR)
cmake --build build/$(1)
$(if $(filter thread,$(1)),setarch -R) build/$(1)/native_tests
endef
