BIN := .venv/bin
READY := .venv/.installed

.PHONY: test lint

test: $(READY)
	$(BIN)/pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml requirements-dev.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@
