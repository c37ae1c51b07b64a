PYTHON ?= python3
BIN := .venv/bin
READING := .venv/installed-for-reading
DEVELOPING := .venv/installed

.PHONY: book test quick lab lint clean

book: $(READING)
	$(BIN)/jupyter-book build . $(if $(NORMLIB_STRICT),--warningiserror --keep-going)
	@echo "Open file://$(CURDIR)/_build/html/index.html"

test: $(DEVELOPING)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

quick: $(DEVELOPING)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -m "not slow"

lab: $(READING)
	$(BIN)/jupyter-lab chapters

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy normlib

clean:
	rm -rf _build

$(BIN)/pip:
	@$(PYTHON) .ci/check_python.py
	$(PYTHON) -m venv .venv

$(READING): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[book]"
	touch $@

$(DEVELOPING): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[book,fast,dev]"
	touch $(READING) $@
