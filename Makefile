# Each target does all of its own set-up, into .venv and build/.

JOBS ?= $(shell nproc)
SEED ?= 0
FUZZ_SECONDS ?= 60
PRESETS ?= release asan tsan
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CORE := $(shell find include src -name '*.h' -o -name '*.cpp')
BINDINGS := $(wildcard python/bindings/*.h python/bindings/*.cpp)
CPP_TESTS := $(shell find tests/cpp tests/fuzz tests/libtorch examples benchmarks -name '*.h' -o -name '*.cpp')

.PHONY: build demo test test-cpp test-python test-cluster test-dist soak fuzz dist libtorch lint format bench bench-cluster clean cpp-packages
.NOTPARALLEL:

build: .venv/.installed

demo: build
	@scripts/setup.sh data
	python examples/demo.py

test: test-cpp test-python

test-cpp: $(PRESETS:%=ctest-%)

ctest-%: configure-%
	cmake --build --preset $*
	ctest --preset $* --parallel $(JOBS)

configure-%: .venv/.ready cpp-packages
	cmake --preset $* --log-level=WARNING

# C++ programs for the Python tests, built as a user would against the installed package.
libtorch: configure-release
	cmake --build --preset release --target ripstop_core
	cmake --install build/release --prefix build/prefix >/dev/null
	cmake -S tests/libtorch -B build/libtorch -G Ninja --log-level=WARNING \
	  -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/libtorch

test-python: build libtorch
	@scripts/setup.sh browser
	@scripts/setup.sh mpi
	@python -m compileall -q python tests/python/scripts
	pytest -n 2 -m "not long"

# As root, best on a machine that can be thrown away: it installs Slurm and an ssh server.
test-cluster: build
	@scripts/setup.sh cluster
	pytest tests/cluster

# FUZZ_TARGETS may name some of them.
fuzz: .venv/.ready cpp-packages
	@scripts/setup.sh fuzz
	cmake --preset fuzz --log-level=WARNING
	cmake --build --preset fuzz
	scripts/fuzz.py --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

soak: build
	pytest -n 2 -m long
	pytest tests/soak -s --soak-seed=$(SEED)

# The wheel is built from the source distribution, and gets its own copy of OpenSSL.
dist: .venv/.ready
	rm -rf dist build/dist
	uv pip install --quiet --python .venv --group dist
	uv build --quiet --python .venv --out-dir build/dist
	auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist
	auditwheel show dist/*.whl

test-dist: dist
	pytest tests/packages -s

lint: build libtorch
	clang-format --dry-run --Werror $(CORE) $(BINDINGS) $(CPP_TESTS)
	ruff format --check
	ruff check
	mypy
	scripts/tidy.py

format: .venv/.ready
	clang-format -i $(CORE) $(BINDINGS) $(CPP_TESTS)
	ruff check --fix-only
	ruff format

bench: build configure-release
	@scripts/setup.sh data
	python benchmarks/step_time.py --engines 2 8 --plot build/step_time.png
	python benchmarks/step_time.py --workers 4
	if grep -q bf16 /proc/cpuinfo; then python benchmarks/step_time.py --precision bf16; \
	else echo "bf16 is left out: this CPU has no instructions for it."; fi
	python benchmarks/step_profile.py
	python benchmarks/memory.py
	python benchmarks/checkpoint_pause.py
	python benchmarks/stages.py
	python benchmarks/growth.py
	python benchmarks/recovery.py
	python benchmarks/report_time.py
	@scripts/setup.sh mpi
	python benchmarks/all_reduce.py
	cmake --build --preset release --target coordinator_cpu
	for hosts in 16 64 128; do build/release/coordinator_cpu $$hosts $$((1024 / hosts)); done
	python benchmarks/slow_worker.py
	@scripts/setup.sh horovod
	python benchmarks/against_horovod.py
	@scripts/setup.sh flower
	python benchmarks/federated_rounds.py
	python benchmarks/federated_accuracy.py

# As root, for the network namespaces.
bench-cluster: build
	@scripts/setup.sh data
	@scripts/setup.sh network
	python benchmarks/step_time.py --two-hosts --rounds 16
	python benchmarks/host_loss.py

clean:
	rm -rf build .venv/.installed

cpp-packages:
	@scripts/setup.sh cpp

.venv/.ready: pyproject.toml scripts/setup.sh
	@scripts/setup.sh venv
	@touch $@

# The install is editable: a change to a Python file needs no build.
.venv/.installed: .venv/.ready CMakeLists.txt $(wildcard cmake/*) $(CORE) $(BINDINGS)
	@touch $@.started
	uv pip install --python .venv --no-build-isolation --no-deps --reinstall-package ripstop \
	  --config-setting build-dir=build/python --editable .
	@mv $@.started $@
