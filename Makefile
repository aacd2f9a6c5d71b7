# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Much of a test is waiting, so two run at a time.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup
CMAKE := $(BIN)/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja -DDISTOPT_WERROR=ON
CXX_FILES := $(shell find csrc test -name '*.cpp' -o -name '*.h')
# What depends on the MPI library. The adapters reach it only through the core.
MPI_TESTS := test/hosts $(patsubst %,test/parallel/test_%.py,\
	world launch faults ending agreement moves process_sets join distoptrun)
# What the tests of the torch.distributed transport leave to the general ones.
GLOO_TESTS := $(patsubst %,test/parallel/test_%.py,\
	collective_gradients torch_join torch_loss_scale torch_sharding_faults)

.PHONY: demo test test-full test-openmpi test-gloo test-sanitizers soak check-install docs bench lint format core clean

demo: core
	$(BIN)/mpirun -n 2 $(BIN)/python examples/digits.py

test: .venv/developer core
	$(PYTEST) $(ARGS)

test-full: .venv/developer core
	$(PYTEST) --full $(ARGS)

test-openmpi: .venv/developer core
	$(PYTEST) --mpi=openmpi $(or $(ARGS),$(MPI_TESTS))

test-gloo: .venv/developer core
	$(BIN)/pytest --transport=torch $(or $(ARGS),-k 2-torch $(GLOO_TESTS))

test-sanitizers: .venv/installed
	$(call run_sanitized,address,address$(COMMA)undefined)
	$(call run_sanitized,thread,thread)

soak: .venv/developer core
	SOAK_OPERATIONS=100000 $(BIN)/pytest test/parallel/test_soak.py -rP $(ARGS)

check-install: .venv/developer
	$(BIN)/pytest test/install $(ARGS)

docs: .venv/developer core
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs/api build/api

bench: .venv/developer core
	$(BIN)/python -m benchmarks --publish $(ARGS)

lint: .venv/developer
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/developer
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

# Installing has built the core. Later changes are rebuilt straight into the package.
core: .venv/core

.venv/core: CMakeLists.txt $(filter csrc/%,$(CXX_FILES)) | .venv/installed
	@if [ ! -e $@ ] || [ -n "$$(find $^ -newer $@)" ]; then \
		$(CMAKE) -S . -B build/module --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python \
			-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/distopt && \
		$(BIN)/ninja -C build/module --quiet && touch $@; \
	fi

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) cmake ninja nanobind 'scikit-build-core[setuptools]' 'setuptools>=77'
	PATH="$(BIN):$$PATH" SKBUILD_CMAKE_DEFINE=DISTOPT_WERROR=ON \
		$(PIP_INSTALL) --no-build-isolation --editable '.[mpich,torch]' scikit-learn tqdm
	touch $@ .venv/core

# The other frameworks and the tools, which the demo does not need. pip finds distopt installed.
.venv/developer: .venv/installed
	$(PIP_INSTALL) 'distopt[dev]'
	touch $@

clean:
	rm -rf build distopt/*.so .venv/core

COMMA := ,
define run_sanitized
	$(CMAKE) -S . -B build/$(1) --log-level=WARNING -DCMAKE_BUILD_TYPE=RelWithDebInfo -DDISTOPT_SANITIZE=$(2)
	$(BIN)/ninja -C build/$(1) --quiet
	build/$(1)/native_tests
endef
