PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench clean

demo: .venv/.installed
	$(BIN)/gateway demo

test: .venv/.installed-dev tests/js/node_modules/.installed
	$(BIN)/pytest -n 4 $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf .venv tests/js/node_modules dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@ .venv/.installed

# Without Node, the tests that need it skip.
tests/js/node_modules/.installed: tests/js/package.json
	@if command -v npm >/dev/null; then \
		cd tests/js && npm install --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel=error \
		&& touch node_modules/.installed; \
	fi
