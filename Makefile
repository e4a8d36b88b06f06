PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: install demo test lint bench

install: $(VENV)/.installed

demo: install
	$(BIN)/python -m ctrl_ft.train --strategy single
	test -d runs/demo/saved_model || $(BIN)/ctrl-ft export --model runs/demo --output runs/demo/saved_model
	$(BIN)/ctrl-ft evaluate --model runs/demo --samples 12

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy ctrl_ft/api.py  # Above, its stub stands in for it.
	$(BIN)/python tools/write_api_stub.py | diff ctrl_ft/api.pyi -

bench: install .venv-peers/.installed
	$(BIN)/python tools/benchmark_speed.py --peers .venv-peers/bin/python

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	@($(PIP) cython setuptools wheel && $(PIP) --no-build-isolation fastBPE) > $(VENV)/fastbpe.log 2>&1 \
		|| echo "fastBPE did not build (see $(VENV)/fastbpe.log). CTRL's tokenizer gives the same ids without it."
	touch $@

$(VENV)/.test: $(VENV)/.installed
	$(PIP) --editable '.[test,serve]'
	touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(PIP) --editable '.[lint,serve]'
	touch $@

.venv-peers/.installed: tools/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --disable-pip-version-check --requirement tools/peers.txt
	touch $@
