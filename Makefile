# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Much of a test is waiting, so two run at a time.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup
CMAKE := $(BIN)/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja -DDISTOPT_WERROR=ON
CXX_FILES := $(shell find csrc test -name '*.cpp' -o -name '*.h')
# Most of their time goes to starting many ranks, or frameworks.
LONG_TESTS := test/hosts $(patsubst %,test/test_%.py,graph_jobs horovod_scripts keras_programs) \
	$(patsubst %,test/parallel/test_%.py,fault_injection horovod_results scale soak \
	keras_devices keras_ranks keras_uneven keras_worlds torch_distributed_jobs torch_overlap_on_hosts)
# What depends on the MPI library. The adapters reach it only through the core.
MPI_TESTS := test/hosts $(patsubst %,test/parallel/test_%.py,\
	world launch faults ending agreement moves process_sets join distoptrun)
# With these too, since ZeroMQ also comes with a bootstrap and a launcher of its own.
ZEROMQ_TESTS := $(MPI_TESTS) $(patsubst %,test/parallel/test_%.py,\
	reductions compression adasum timeline fault_injection torch_overlap_on_hosts torch_backend)
# What the tests of the torch.distributed transport leave to the general ones.
GLOO_TESTS := $(patsubst %,test/parallel/test_%.py,\
	collective_gradients torch_join torch_loss_scale torch_sharding_faults)
# Those that have cases on a GPU. The others would import frameworks that may be missing.
GPU_TESTS := $(shell grep -rlE 'on_each_device|DEVICES|NEEDS_GPU|needs_gpu|FORMS' test --include='test_*.py')
GPU_BIN := $(CURDIR)/.venv-gpu/bin
OUTER = $(shell $(PYTHON) -c 'import sys; print(sys.prefix)')
GPU_PATH = PATH="$(GPU_BIN):$(OUTER)/bin:$$PATH" LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(OUTER)/lib"
ON_GPUS = $(GPU_PATH) $(GPU_BIN)/python

.PHONY: demo test test-long test-full test-openmpi test-zeromq test-launchers test-elastic test-tools test-gloo test-gpu test-sanitizers
.PHONY: soak chaos check-install docs bench bench-gpu has-gpu lint format core clean

demo: core
	$(BIN)/mpirun -n 2 $(BIN)/python examples/digits.py

test: .venv/developer core
	$(PYTEST) $(addprefix --ignore=,$(LONG_TESTS) test/launchers) $(ARGS)

test-long: .venv/developer core
	$(PYTEST) $(LONG_TESTS) $(ARGS)

test-full: .venv/developer core
	$(PYTEST) --full $(ARGS)

test-openmpi: .venv/developer core
	$(PYTEST) --mpi=openmpi $(or $(ARGS),$(MPI_TESTS))

test-zeromq: .venv/developer core
	$(PYTEST) --mpi=none $(or $(ARGS),$(ZEROMQ_TESTS))

test-launchers: .venv/developer core
	$(PYTEST) --full test/launchers $(ARGS)

test-elastic: .venv/developer core
	$(PYTEST) --full -m full test/elastic $(ARGS)

test-tools: .venv/developer core
	$(PYTEST) --full -m full test/tools $(ARGS)

chaos: .venv/developer core
	CHAOS_EVENTS=80 $(PYTEST) --full test/elastic/test_chaos.py -rP $(ARGS)

test-gloo: .venv/developer core
	$(BIN)/pytest --transport=torch $(or $(ARGS),-k 2-torch $(GLOO_TESTS))

test-gpu: has-gpu
	$(ON_GPUS) -m pytest -m gpu $(GPU_TESTS) $(ARGS)

bench-gpu: has-gpu
	$(ON_GPUS) -m benchmarks gpu_training gpu_adam_swa $(ARGS)

has-gpu: .venv-gpu/core
	@$(ON_GPUS) -c 'import torch; torch.cuda.is_available() or exit("PyTorch finds no CUDA GPU.")'

test-sanitizers: .venv/installed
	$(call run_sanitized,address,address$(COMMA)undefined)
	$(call run_sanitized,thread,thread)

soak: .venv/developer core
	SOAK_OPERATIONS=100000 $(BIN)/pytest test/parallel/test_soak.py -rP $(ARGS)

check-install: .venv/developer
	$(BIN)/pytest test/install $(ARGS)

docs: .venv/developer core
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs/api build/api

bench: .venv/developer .venv/torchft core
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

# A peer in the benchmark. It needs an older protobuf than TensorFlow does.
.venv/torchft: | .venv/developer
	$(BIN)/pip install --quiet --target $@ --no-deps torchft==0.2.0
	$(BIN)/pip install --quiet --target $@ opentelemetry-sdk==1.39.0 opentelemetry-exporter-otlp-proto-http==1.39.0

# It sees what $(PYTHON) has, so the machine's own frameworks are used, and pip adds only what lacks.
.venv-gpu/core: CMakeLists.txt $(filter csrc/%,$(CXX_FILES))
	$(PYTHON) -m venv --without-pip .venv-gpu
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
		> "$$($(GPU_BIN)/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(ON_GPUS) -m pip install --quiet cloudpickle cmake keras ml_dtypes mpi4py nanobind psutil pytest \
		pytest-timeout pytest-xdist pyzmq safetensors torch wrapt $$($(GPU_PATH) command -v mpirun >/dev/null || echo mpich)
	$(GPU_BIN)/python -m cmake -S . -B build/gpu --log-level=WARNING \
		-DPython_EXECUTABLE=$(GPU_BIN)/python -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/distopt
	$(GPU_BIN)/python -m cmake --build build/gpu --parallel $$(getconf _NPROCESSORS_ONLN)
	touch $@

clean:
	rm -rf build distopt/*.so .venv/core .venv-gpu/core

COMMA := ,
define run_sanitized
	$(CMAKE) -S . -B build/$(1) --log-level=WARNING -DCMAKE_BUILD_TYPE=RelWithDebInfo -DDISTOPT_SANITIZE=$(2)
	$(BIN)/ninja -C build/$(1) --quiet
	build/$(1)/native_tests
endef
