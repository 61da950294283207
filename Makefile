PYTHON ?= python3
VENV ?= .venv
# Each test process holds TensorFlow, and about 2 GB.
JOBS ?= 2
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
# Python compiles the modules that it uses, which are a small part of those that pip would compile.
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --no-compile -c $(CONSTRAINTS)
# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick install-oldest install-old-litert install-hub test-oldest lint docs

demo: $(VENV)/.installed
	$(BIN)/weightbook demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(JOBS)

# The tests that are marked `@helpers.quick`, to run between commits.
test-quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(JOBS) -m quick

# After the other environment, since both installs write weightbook.egg-info.
install-oldest: $(VENV)/.installed-dev
	$(MAKE) VENV=$(VENV)-oldest CONSTRAINTS=constraints-oldest.txt $(VENV)-oldest/.installed-test

# For tests/export/versions_test.py: a release that apps still ship, and that gets some files wrong.
install-old-litert: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --disable-pip-version-check -q --no-deps --upgrade \
		--target $(VENV)/old-litert ai-edge-litert==1.2.0

# For the tests with keras-hub. It needs an older Keras than constraints.txt has, so they get both
# from a folder of their own.
install-hub: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --disable-pip-version-check -q --no-deps --no-compile --upgrade \
		--target $(VENV)/hub 'keras-hub>=0.32,<0.33' 'keras<3.16' 'tokenizers<1' sentencepiece regex \
		'tensorflow-text==2.22.*' 'litert-lm-api==0.20.*' 'litert-lm-builder==0.18.*' tomli \
		'onnxruntime-genai==0.18.*'

# The quick tests with the oldest supported versions, in an environment of their own.
test-oldest: install-oldest
	$(VENV)-oldest/bin/python -m pytest -n $(JOBS) -m quick

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Writes docs/api.md from the docstrings.
docs: $(VENV)/.installed
	$(BIN)/python -m tools.api_docs

# Debian's Python cannot put pip into a new environment unless python3-venv is installed.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV) || { $(PYTHON) -m venv --without-pip $(VENV) && \
		$(PYTHON) -m pip --python $(BIN)/python install pip; }

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) -q -e '.[litert]'
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) -q -e '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-test: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) -q -e '.[test]'
	touch $@
