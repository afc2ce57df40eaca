# Every target sets up what it needs in .venv. `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The tests start hundreds of processes, which would each compile the package if no bytecode were kept.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q
SPREAD := -n auto --maxprocesses 8 --dist loadfile
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT = $(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq

# The strict editable install links each file into a tree that looks like the package, which mypy and
# editors need. It must be made again when a file is added, so its stamp is named after the list of files.
FILES := $(sort $(shell find pipeline stages sources -name '*.py' -o -name '*.pyi' -o -name '*.[ch]'))
LINKED := $(VENV)/.linked-$(firstword $(shell echo $(FILES) | cksum))

# The tests hold today's engine to the batches and states of this commit.
RELEASE := b23dcc2
RELEASED := .tools/released-$(RELEASE)
MAKERS := $(patsubst requirements/%.txt,.tools/%,$(wildcard requirements/makers-*.txt))

# Wheels are built on Linux for x86-64, where GCC also compiles for ARM. Both compile against glibc 2.28.
CONDA := micromamba create --quiet --yes --channel conda-forge
WHEEL_TOOLS := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.tools/wheels/.installed)

CORE_TESTS := tests/pythons $(patsubst %,tests/engine/test_%.py,bounds_and_ends long_generators parallel sample_stages)
# Decoding on the device needs a newer torchvision than goes with the oldest torch.
OLDEST_TESTS := $(CORE_TESTS) -k 'not decoding_on_the_device' tests/config/test_config_building.py \
	$(patsubst %,tests/engine/test_%.py,dataloader epoch_properties golden to_device) \
	$(patsubst %,tests/formats/test_%.py,csv table_formats token_files)
# Two files need libraries that are not installed there. And without glibc's allocator, a window's memory is not handed back.
FREE_THREADED_TESTS := tests/pythons tests/engine $(patsubst %,--ignore tests/engine/test_%.py,dataloader to_device) \
	-k 'not a_window_is_not_held_twice'

.PHONY: help demo test test-s3 test-trainers test-slow test-oldest test-free-threaded test-cuda check format wheels bench reference clean

help:  ## List the targets
	@grep -E '^[a-z0-9-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 20

demo: $(VENV)/.demo  ## Pack real images, then train on them from disk and over HTTP
	$(BIN)/python examples/demo.py

test: $(VENV)/.test $(RELEASED)  ## Run the tests that need no server or framework
	$(PYTEST) $(SPREAD) $(ARGS)

test-s3: $(VENV)/.test .tools/seaweedfs .tools/azurite/.installed .tools/gcs-emulator  ## Test against nginx, SeaweedFS and the emulators of GCS and Azure
	@command -v nginx >/dev/null || test -x /usr/sbin/nginx || { $(APT) nginx-light; }
	$(PYTEST) -m s3 $(ARGS)

test-trainers: $(VENV)/.trainers  ## Test inside Lightning, Accelerate, Trainer, Ray Train, open_clip and timm
	$(PYTEST) -m trainers $(ARGS)

test-slow: $(VENV)/.slow $(RELEASED) .tools/img2dataset/.installed $(MAKERS) $(WHEEL_TOOLS)  ## Test more seeds, whole training runs, Ray, img2dataset, a browser, ARM and the wheels
	@command -v chromium >/dev/null || { $(APT) chromium; }
	@command -v ffmpeg >/dev/null || { $(APT) ffmpeg; }
	@test "$$(uname -m)" != x86_64 || { command -v aarch64-linux-gnu-gcc && command -v qemu-aarch64; } >/dev/null || \
		{ $(APT) gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user; }
	$(PYTEST) $(SPREAD) -m slow $(ARGS)

test-oldest: .tools/oldest/.built  ## Test the core on the oldest Python, torch and libraries that are supported
	PYTHONDONTWRITEBYTECODE= $(<D)/bin/python -m pytest -q $(SPREAD) $(OLDEST_TESTS) $(ARGS)

test-free-threaded: .tools/free-threaded/.built  ## Test the engine on a Python without the GIL
	PYTHONPATH=$(CURDIR)/tests/pythons/stand_ins PYTHONDONTWRITEBYTECODE= \
		$(<D)/bin/python -m pytest -q $(SPREAD) $(FREE_THREADED_TESTS) $(ARGS)

test-cuda: $(VENV)/.test  ## Test on a GPU
	$(PYTEST) -m cuda $(ARGS)

check: $(VENV)/.trainers  ## Run ruff on all code, and strict mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$$(echo build/__editable__.*) $(BIN)/mypy -p shardline

format: $(VENV)/.test  ## Format the code
	$(BIN)/ruff check --fix --quiet . || true
	$(BIN)/ruff format .

wheels: $(WHEEL_TOOLS)  ## Build the sdist and audited manylinux wheels for x86-64 and ARM, in dist/
	@test -n "$(WHEEL_TOOLS)" || { echo "This needs Linux on x86-64. For this machine alone: pip wheel --no-deps ."; exit 1; }
	.tools/wheels/audit/bin/python .ci/build_wheels.py $(ARGS)

bench: $(VENV)/.bench  ## Measure beside the rivals. ARGS="--help" lists the options
	$(BIN)/python -m benchmarks $(ARGS)

reference: $(VENV)/.test  ## Write docs/reference.md from the docstrings
	$(BIN)/python docs/make_reference.py

clean:  ## Remove everything that the other targets made
	rm -rf $(VENV) .tools .bench build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(LINKED): pyproject.toml setup.py $(filter %.c %.h,$(FILES)) | $(BIN)/python
	rm -rf $(VENV)/.linked-* build/__editable__.*
	$(PIP) --editable '.[image]' --config-settings editable_mode=strict
	@touch $@

$(VENV)/.demo: requirements/demo.txt | $(LINKED)
	$(PIP) -r $<
	@touch $@

$(VENV)/.test: requirements/test.txt pyproject.toml | $(LINKED)
	$(PIP) -r $< --editable '.[all]' --config-settings editable_mode=strict
	$(PIP) --upgrade --no-deps --target .tools/webdataset-0.2.86 webdataset==0.2.86
	@touch $@

$(VENV)/.trainers: requirements/trainers.txt | $(VENV)/.test
	$(PIP) -r $<
	@touch $@

$(VENV)/.slow: requirements/slow.txt | $(VENV)/.test
	$(PIP) -r $<
	@touch $@

$(VENV)/.bench: benchmarks/requirements.txt | $(VENV)/.test
	$(PIP) -r $<
	@touch $@

# The packages that write each format's files for the tests. Each list is whole, and is kept out of $(VENV).
.tools/makers-%: requirements/makers-%.txt | $(VENV)/.test
	rm -rf $@ && $(PIP) --no-deps --target $@ -r $<
	@touch $@

$(RELEASED): | $(VENV)/.test
	@if git cat-file -e $(RELEASE) 2>/dev/null; then \
		rm -rf $@-source && mkdir -p $@-source && git archive $(RELEASE) | tar -x -C $@-source && \
		$(PIP) --no-deps --target $@ ./$@-source && rm -rf $@-source; \
	else echo "This clone lacks the commit $(RELEASE), so the tests that compare with it are skipped."; fi

.tools/img2dataset/.installed: requirements/img2dataset.txt | $(BIN)/python
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --disable-pip-version-check --no-compile -r $<
	@touch $@

.tools/seaweedfs:
	@command -v micromamba >/dev/null || { echo "SeaweedFS comes from conda-forge: install micromamba first."; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

.tools/azurite/.installed:
	@{ command -v npm && node -e 'process.exit(+(parseInt(process.versions.node) < 20))'; } >/dev/null || \
		micromamba create --quiet --yes --prefix $(CURDIR)/.tools/node --channel conda-forge 'nodejs>=20,<23'
	PATH="$(CURDIR)/.tools/node/bin:$$PATH" npm install --prefix $(@D) --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
	@touch $@

.tools/gcs-emulator: | $(BIN)/python
	$(PIP) --target $@ gcp-storage-emulator==2026.7.19

.tools/wheels/.installed: requirements/wheels.txt
	@command -v micromamba >/dev/null || { echo "The compilers come from conda-forge: install micromamba first."; exit 1; }
	rm -rf $(@D)
	$(CONDA) --prefix $(CURDIR)/$(@D)/gcc gcc_impl_linux-64=14.3 sysroot_linux-64=2.28 \
		gcc_impl_linux-aarch64=14.3 sysroot_linux-aarch64=2.28 actionlint=1.7
	set -e; for pair in cp310:3.10.*=*_cpython abi3:3.11.*=*_cpython cp314t:3.14.*=*_cp314t; do \
		$(CONDA) --prefix $(CURDIR)/$(@D)/$${pair%:*}-x86_64 "python=$${pair#*:}" "setuptools>=77"; \
		CONDA_OVERRIDE_GLIBC=2.28 $(CONDA) --prefix $(CURDIR)/$(@D)/$${pair%:*}-aarch64 --platform linux-aarch64 \
			--no-deps "python=$${pair#*:}"; \
	done
	$(PYTHON) -m venv $(@D)/audit
	$(@D)/audit/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

CONDA_oldest := python=3.10 'pytorch=2.4.0=cpu_generic*' 'torchvision=0.19.0=cpu*' numpy=1.24
CONDA_free-threaded := python-freethreading=3.14

.tools/oldest/.installed .tools/free-threaded/.installed: .tools/%/.installed: requirements/%.txt
	@command -v micromamba >/dev/null || { echo "This Python comes from conda-forge: install micromamba first."; exit 1; }
	rm -rf $(@D) && micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge $(CONDA_$*) pip
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --prefer-binary -r $<
	@touch $@

# Built from a copy, so that nothing is written into the tree. A folder changes when a file leaves it.
.tools/oldest/.built .tools/free-threaded/.built: %/.built: %/.installed pyproject.toml setup.py $(FILES) $(sort $(dir $(FILES)))
	rm -rf $*/tree && mkdir $*/tree
	@tar -c pyproject.toml setup.py MANIFEST.in README.md LICENSE pipeline/py.typed $(FILES) | tar -x -C $*/tree
	$*/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation --force-reinstall $*/tree
	@rm -rf $*/tree && touch $@
