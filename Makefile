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

.PHONY: help demo test test-s3 test-trainers test-slow test-cuda check format bench reference clean

help:  ## List the targets
	@grep -E '^[a-z0-9-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 16

demo: $(VENV)/.demo  ## Pack real images, then train on them from disk and over HTTP
	$(BIN)/python examples/demo.py

test: $(VENV)/.test $(RELEASED)  ## Run the tests that need no server or framework
	$(PYTEST) $(SPREAD) $(ARGS)

test-s3: $(VENV)/.test .tools/seaweedfs  ## Test against nginx and SeaweedFS
	@command -v nginx >/dev/null || test -x /usr/sbin/nginx || { $(APT) nginx-light; }
	$(PYTEST) -m s3 $(ARGS)

test-trainers: $(VENV)/.trainers  ## Test inside Lightning, Accelerate, Trainer, Ray Train, open_clip and timm
	$(PYTEST) -m trainers $(ARGS)

test-slow: $(VENV)/.slow $(RELEASED) .tools/img2dataset/.installed $(MAKERS)  ## Test more seeds, whole training runs, Ray, img2dataset, a browser, ARM and a fresh wheel
	@command -v chromium >/dev/null || { $(APT) chromium; }
	@command -v ffmpeg >/dev/null || { $(APT) ffmpeg; }
	@test "$$(uname -m)" != x86_64 || { command -v aarch64-linux-gnu-gcc && command -v qemu-aarch64; } >/dev/null || \
		{ $(APT) gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user; }
	$(PYTEST) $(SPREAD) -m slow $(ARGS)

test-cuda: $(VENV)/.test  ## Test on a GPU
	$(PYTEST) -m cuda $(ARGS)

check: $(VENV)/.trainers  ## Run ruff on all code, and strict mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$$(echo build/__editable__.*) $(BIN)/mypy -p shardline

format: $(VENV)/.test  ## Format the code
	$(BIN)/ruff check --fix --quiet . || true
	$(BIN)/ruff format .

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
