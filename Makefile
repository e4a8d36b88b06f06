PYTHON ?= python3
VENV ?= .venv
INTENTS ?= ../shared/intents
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --disable-pip-version-check --prefer-binary
SITE = import sysconfig; print(sysconfig.get_path("purelib"))
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow test-variants test-oracle lint generated bench

install: $(VENV)/.installed

demo: install
	$(BIN)/ctrl-ft train --config configs/demo.toml --output runs/demo
	test -d runs/demo/saved_model || $(BIN)/ctrl-ft export --model runs/demo --output runs/demo/saved_model
	$(BIN)/ctrl-ft evaluate --model runs/demo --samples 8

test: $(VENV)/.test
	$(PYTEST) -m 'not slow and not variant' --ignore tests/oracle

test-slow: $(VENV)/.test
	$(PYTEST) -m 'slow and not variant' --ignore tests/oracle

test-variants: $(VENV)/.test
	$(PYTEST) -m variant --ignore tests/oracle

# transformers holds `tokenizers` to 0.x, and a user gets the newest, so these have an environment of their own.
test-oracle: BIN = .venv-oracle/bin
test-oracle: .venv-oracle/.installed
	$(PYTEST) tests/oracle tests/tokenizers/test_huggingface.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy ctrl_ft/api.py  # Above, its stub stands in for it.
	$(BIN)/python tools/write_api_stub.py | diff ctrl_ft/api.pyi -

generated: $(VENV)/.lint
	$(BIN)/python tools/write_flag_reference.py > docs/flags.md
	$(BIN)/python tools/write_api_stub.py > ctrl_ft/api.pyi

# llama.cpp is one of the peers. Where it is not installed, micromamba fetches conda-forge's build.
bench: $(VENV)/.test .venv-peers/.installed
	command -v llama-server || test -d .venv-llama \
		|| micromamba create --yes --quiet --prefix $(CURDIR)/.venv-llama --channel conda-forge llama.cpp
	PATH="$$PATH:$(CURDIR)/.venv-llama/bin" $(BIN)/python tools/benchmark_speed.py --peers .venv-peers/bin/python --intents $(INTENTS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[constraints]'
	@($(PIP) cython setuptools wheel && $(PIP) --no-build-isolation fastBPE) > $(VENV)/fastbpe.log 2>&1 \
		|| echo "fastBPE did not build (see $(VENV)/fastbpe.log). CTRL's tokenizer gives the same ids without it."
	touch $@

$(VENV)/.test: $(VENV)/.installed
	$(PIP) --editable '.[test,serve,tables]'
	touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(PIP) --editable '.[lint,serve,tables]'
	touch $@

# It lies over the usual environment, and holds only what that one lacks or has in another version.
.venv-oracle/.installed: $(VENV)/.test
	$(PYTHON) -m venv .venv-oracle
	$(VENV)/bin/python -c '$(SITE)' > "$$(.venv-oracle/bin/python -c '$(SITE)')/usual.pth"
	.venv-oracle/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[test,serve,oracle]'
	touch $@

.venv-peers/.installed: tools/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --disable-pip-version-check --requirement tools/peers.txt
	touch $@
