# docs/install.md describes the targets.

BUILD ?= build/main
JOBS ?= $(shell nproc)
VENV := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/megaweave/venv
PYTHON = $(VENV)/bin/python

# Usage: $(call configure,FOLDER,OPTIONS). A folder keeps the options that it has been given.
configure = cmake -S . -B $(1) -G Ninja --log-level=WARNING \
	$(if $(shell command -v ccache),-DCMAKE_C_COMPILER_LAUNCHER=ccache) $(2) $(CMAKE_FLAGS)

.PHONY: native lint format

native:
	$(call configure,$(BUILD))
	cmake --build $(BUILD) -j $(JOBS) --target all native
	cmake --install $(BUILD) --component python --prefix python

lint:
	@$(call configure,build/lint,-DMW_TESTS=ON -DMW_BENCH=ON -DCMAKE_C_COMPILER=clang) >/dev/null
	@scripts/lint build/lint $(PYTHON) $(FILES)

format:
	git ls-files -co --exclude-standard -- $(FILES) | grep '\.[ch]$$' | xargs -r clang-format-14 -i
	git ls-files -co --exclude-standard -- $(FILES) | grep '\.py$$' | xargs -r $(PYTHON) -m ruff format
