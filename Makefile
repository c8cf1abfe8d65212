# Needs only Python and make. Everything else is installed into this checkout.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
LAYERS := sims controllers cluster services
RELEASE := 0ac3ed9

.PHONY: demo test test-long lint docs bench bench-list install clean

demo: install
	$(BIN)/simyard train arm-reach

test: install
	$(PYTEST) -m "not long"

# Clusters, faults and whole trainings.
test-long: install .venv-gnubg/.installed
	$(PYTEST) -m long
	$(PYTEST) --dist worksteal benchmarks/checks

# mypy and import-linter cannot follow the directories' mapping into one package, so they get a
# namespace package of links.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types/simyard
	$(foreach layer,$(LAYERS),ln -sfn ../../../$(layer) build/types/simyard/$(layer);)
	MYPYPATH=build/types $(BIN)/mypy --strict -p simyard
	PYTHONPATH=build/types $(BIN)/lint-imports

docs: install
	$(BIN)/python docs/generate_reference.py
	$(BIN)/python -m benchmarks --page

# The default tier, or by name: `make bench ARGS="arm-hard --seeds 1"`.
bench: install .venv-peers/.installed .venv-release/.installed .venv-gnubg/.installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-list: install
	$(BIN)/python -m benchmarks --list

install: .venv/.installed

# uv finds or fetches the Python of .python-version, the newest for which Ray has wheels.
.venv/.installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --allow-existing .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --constraints constraints.txt --editable '.[all]' --group dev
	touch $@

# Other libraries and their tasks. They bring PyTorch, and pin an older Gymnasium and JAX. Numba is
# pinned because both environments share the kernel cache.
.venv-peers/.installed: pyproject.toml | $(UV)
	$(UV) venv --allow-existing .venv-peers
	$(UV) pip install --python .venv-peers/bin/python --compile-bytecode --editable . --group peers $(shell grep '^numba==' constraints.txt)
	touch $@

# The baseline of the side-by-side benchmarks, with its own pinned libraries.
.venv-release/.installed: | $(UV)
	$(UV) venv --allow-existing .venv-release
	git archive --prefix=source/ $(RELEASE) | tar -x -C .venv-release
	$(UV) pip install --python .venv-release/bin/python --compile-bytecode --constraints .venv-release/source/constraints.txt .venv-release/source
	touch $@

# The backgammon rules are checked against this, which has no wheels past Python 3.13.
.venv-gnubg/.installed: | $(UV)
	-$(UV) venv --clear --no-project --python '>=3.10,<3.14' .venv-gnubg && \
		$(UV) pip install --python .venv-gnubg/bin/python gnubg-nn==1.1.0a11 && touch $@

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv || \
		{ $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; }

clean:
	rm -rf .venv .venv-* .tools build dist *.egg-info
