# make run        a short, checked serving batch
# make test       all C++ and Python tests, in JOBS processes; with ASAN=1 the C++ unit tests run as in test-asan
# make test-vllm  the vLLM back end in the real vLLM, which gets an environment of its own under build/vllm/
#                 make test-sglang does the same for SGLang, on the CPU
# make lint       formatters, linters and the type checker
# make sanitize   every GPU kernel under compute-sanitizer; TOOLS picks among its four tools
# make test-asan  the C++ tests under AddressSanitizer and UBSan, from a CPU-only build under build/asan/
#
# The others install Rapt in editable mode, from one incremental build under build/. CMAKE_ARGS reaches CMake.

SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
JOBS ?= 2

ifeq ($(shell $(PYTHON) -c 'import importlib.util as u; print(bool(u.find_spec("torch")))'),True)
python := $(PYTHON)
else
python := .venv/bin/python
venv := .venv/bin/pip
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

# pip's isolated environment would move at every call, and with it the headers that the build depends on.
build_requirements := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
missing_tools := $(foreach tool,cmake ninja,$(if $(shell command -v $(tool)),,$(tool)))
cxx_sources = $(shell find include src python tests examples -regextype egrep -regex '.*\.(h|cc|cuh|cu)')

# With relative paths, clones share one cache. Depend mode, as nvcc's preprocessed output shows only one architecture.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(CMAKE_CXX_COMPILER_LAUNCHER)
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1
export CCACHE_DEPEND ?= 1

# $(call settings,BUILD_CXX_TESTS)
settings = --no-build-isolation --config-settings=build-dir=build --config-settings=cmake.define.RAPT_BUILD_TESTS=$(1) \
  --config-settings=cmake.define.RAPT_UNIT_TESTS=$(if $(ASAN),OFF,ON)

# $(call install,PACKAGE,BUILD_CXX_TESTS). Verbose, since the first build takes minutes.
define install
$(python) -m pip install --verbose --editable $(1) $(call settings,$(2)) 2>&1 | sed -u '/^ *Requirement already satisfied/d'
endef

.NOTPARALLEL:
.PHONY: run test test-vllm test-sglang wheel vllm-environment sglang-environment lint sanitize test-asan compile build-tools

run: build-tools
	$(call install,.,OFF)
	$(python) examples/serve.py

test: build-tools $(if $(ASAN),test-asan)
	$(call install,'.[test]',ON)
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $(JOBS)
	OMP_NUM_THREADS=1 $(python) -m pytest -n $(JOBS) --dist worksteal

# From a wheel, as users install it.
test-vllm test-sglang: test-%: wheel %-environment
	$(python) -m uv pip install --quiet --python build/$* --reinstall-package rapt-attention build/wheel/*.whl
	build/$*/bin/python -c 'import $*'  # or its tests would skip
	OMP_NUM_THREADS=1 build/$*/bin/python -m pytest -n $(JOBS) --dist worksteal tests/in_$*

wheel: build-tools
	rm -rf build/wheel
	$(python) -m pip wheel --quiet --no-deps --wheel-dir build/wheel . $(call settings,ON)

# $(call environment,NAME,PACKAGES)
define environment
$(python) -m pip install --quiet uv
$(python) -m uv venv --quiet --allow-existing --python $(python) build/$(1)
$(python) -m uv pip install --quiet --python build/$(1) $(2) pytest pytest-xdist
endef

vllm-environment: $(venv)
	$(call environment,vllm,'vllm==0.36.*')

sglang-environment: $(venv)
	$(call environment,sglang,--requirements tests/in_sglang/requirements.txt)
	$(python) -m uv pip install --quiet --python build/sglang --no-deps 'sglang==1.0.1'

lint: build-tools
	$(call install,'.[lint]',ON)
	@echo clang-format && clang-format --dry-run --Werror $(cxx_sources)
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	run-clang-tidy -p build -j $(JOBS) -quiet '\.cc$$'

sanitize: build-tools
	$(call install,'.[test]',OFF)
	PYTHON=$(python) tests/sanitize.sh $(TOOLS)

test-asan:
	cmake -S . -B build/asan -G Ninja -DCMAKE_BUILD_TYPE=Debug -DRAPT_CUDA=OFF -DRAPT_BUILD_TESTS=ON -DRAPT_SANITIZE=ON
	cmake --build build/asan
	ctest --test-dir build/asan --output-on-failure --no-tests=error --parallel $(JOBS)

# Needs none of Rapt's dependencies, so they can be installed meanwhile.
compile: build-tools
	$(call install,. --no-deps,ON)

build-tools: $(venv)
	$(python) -m pip install --quiet $(build_requirements) $(missing_tools)

.venv/bin/pip:
	$(PYTHON) -m venv .venv
