# Each target installs what it needs. docs/install.md describes them.

BUILD ?= build/main
JOBS ?= $(shell nproc)
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/megaweave
VENV := $(CACHE)/venv
export CUTLASS_DIR ?= $(CACHE)/cutlass
export MW_UCX_VERSIONS ?= $(CACHE)/ucx
export LLAMA_DIR ?= $(CACHE)/llama
PYTHON = $(VENV)/bin/python
TESTS = -DMW_TESTS=ON -DMW_CUDA=AUTO
CLANG = -DCMAKE_C_COMPILER=clang-14 -DCMAKE_CXX_COMPILER=clang++-14

# uv installs no bytecode, and without a cache of it every rank would compile PyTorch's sources anew.
unexport PYTHONDONTWRITEBYTECODE

# Usage: $(call set_up_python,GROUP). A Python that the caller names is taken as it is.
ifeq ($(origin PYTHON),file)
set_up_python = @scripts/install-system python && scripts/install-python "$(VENV)" $(1)
endif

# Usage: $(call configure,FOLDER,OPTIONS). A folder keeps the options that it has been given.
configure = @cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) $(CMAKE_FLAGS) \
	-DCMAKE_C_COMPILER_LAUNCHER="$$(command -v ccache)" >/dev/null

# Usage: $(call build,FOLDER,OPTIONS,TARGETS)
define build
$(call configure,$(1),$(2))
cmake --build $(1) -j $(JOBS) --target $(3)
endef

# Usage: $(call ctest,FOLDER,OPTIONS). The report holds all that a test printed, and so each skip's reason.
define ctest
$(CTEST_PREFIX) ctest --test-dir $(1) -j $(JOBS) --output-on-failure --no-tests=error \
	--output-junit report.xml --test-output-size-passed 100000000 $(2) $(CTEST_ARGS)
@python3 scripts/check_skips.py $(1)/report.xml
endef

.PHONY: run native test test-c test-python test-real test-emulated test-oldest test-asan test-tsan check-clang
.PHONY: lint format stress bench clean tools-build tools-test tools-lint has-gpu gpu-build gpu-check
# Targets share a build folder, and Ninja already uses all cores.
.NOTPARALLEL:

tools-build:
	@scripts/install-system build

tools-test:
	@scripts/install-system build python test
	@scripts/install-cutlass "$(CUTLASS_DIR)"
	@scripts/install-ucx "$(MW_UCX_VERSIONS)"

tools-lint: tools-test
	@scripts/install-system lint
	$(call set_up_python,lint)

run: tools-build
	$(call build,$(BUILD),,mwrun decoder)
	$(BUILD)/bin/mwrun -n 2 $(BUILD)/bin/decoder

native: tools-build
	$(call build,$(BUILD),,all native)
	@cmake --install $(BUILD) --component python --prefix python >/dev/null

test: test-c test-python

test-c: tools-test
	$(call build,$(BUILD),$(TESTS),all)
	$(call ctest,$(BUILD),-LE emulated)

test-emulated: tools-test
	$(call build,$(BUILD),$(TESTS),all)
	$(call ctest,$(BUILD),-L emulated)

test-python: tools-test native
	$(call set_up_python,test)
	@scripts/install-llama "$(LLAMA_DIR)" "$(PYTHON)"
	MW_BUILD_DIR="$(abspath $(BUILD))" "$(PYTHON)" -m pytest -m "not real" $(ARGS)

test-real: native
	$(call set_up_python,test)
	MW_BUILD_DIR="$(abspath $(BUILD))" "$(PYTHON)" -m pytest -m real $(ARGS)

test-oldest: VENV := $(VENV)-oldest
test-oldest: native
	$(call set_up_python,oldest)
	MW_BUILD_DIR="$(abspath $(BUILD))" "$(PYTHON)" -m pytest -m oldest $(ARGS)

# GCC 12's leak check misreads the thread-local storage of loaded libraries, and crashes on UCX's.
test-asan: CTEST_PREFIX = ASAN_OPTIONS=intercept_tls_get_addr=0
test-asan: tools-test
	$(call build,build/asan,$(TESTS) -DMW_SANITIZE=$(ASAN),all)
	$(call ctest,build/asan)
test-asan: ASAN = address,undefined

# ThreadSanitizer's address map does not allow for as much randomisation as recent kernels apply.
# And it crashes in the hooks that UCX patches into the C library, which TCP does not need.
test-tsan: CTEST_PREFIX = UCX_MEM_EVENTS=no setarch -R
test-tsan: tools-test
	$(call build,build/tsan,$(TESTS) -DMW_SANITIZE=thread,all)
	$(call ctest,build/tsan)

check-clang: tools-lint
	$(call build,build/clang,$(CLANG) $(TESTS) -DMW_BENCH=ON -DMW_WERROR=ON,all)

lint: tools-lint
	$(call configure,build/clang,$(CLANG) $(TESTS) -DMW_BENCH=ON)
	@scripts/lint build/clang "$(PYTHON)" $(FILES)

format: tools-lint
	@git ls-files -co --exclude-standard -- $(FILES) | grep -E '\.(c|h|cpp|cu|cuh)$$' | \
		xargs -r clang-format-14 -i
	@git ls-files -co --exclude-standard -- $(FILES) | grep '\.py$$' | xargs -r "$(PYTHON)" -m ruff format

stress: tools-test native
	$(call set_up_python,test)
	$(call build,$(BUILD),$(TESTS),stress_tests)
	MW_STRESS=1 ctest --test-dir $(BUILD) -R '^(stress|cuda_moe)_' --verbose --no-tests=error $(CTEST_ARGS)
	MW_STRESS=1 MW_BUILD_DIR="$(abspath $(BUILD))" "$(PYTHON)" -m pytest -s tests/python/stress \
		tests/python/fused/test_server.py -k 'stress or busy' $(ARGS)

bench: native
	@scripts/install-system bench
	$(call set_up_python,bench)
	@# A peer that exists for x86-64 alone. What it depends on is for GPUs.
	-@"$(PYTHON)" -m pip install --quiet --no-deps kt-kernel==0.7.2
	@scripts/install-llama "$(LLAMA_DIR)" "$(PYTHON)" llama-bench llama-batched-bench \
		llama-perplexity llama-quantize
	$(call build,$(BUILD),-DMW_BENCH=ON,all)
	PYTHONPATH="$(CURDIR)/python" "$(PYTHON)" bench/run.py --build $(BUILD) $(ARGS)
	$(if $(ARGS),,bench/shmem/run $(BUILD))

has-gpu:
	@scripts/gpu-check --look

# It needs neither cmocka nor a network.
gpu-build: tools-build
	$(call build,build/gpu,-DMW_TESTS=ON -DMW_CUDA=ON $(BARE_CMOCKA),gpu_tests native mwrun)
gpu-build: BARE_CMOCKA = -DCMOCKA_INCLUDE="$(CURDIR)/tests/c/cuda/bare" -DCMOCKA_LIBRARY=bare_cmocka

gpu-check: PYTHON = $(or $(wildcard $(VENV)/bin/python),python3)
gpu-check: has-gpu gpu-build
	@cmake --install build/gpu --component python --prefix python >/dev/null
	@scripts/gpu-check build/gpu "$(PYTHON)" $(STEPS)

clean:
	rm -rf build python/megaweave/_native
