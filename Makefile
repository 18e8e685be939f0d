# Each target does its own set-up, in .venv.
#   PYTHON=/path/to/python   the interpreter to build .venv from (3.11 or later)
#   TORCH_INDEX=URL          PyTorch's CPU index, which saves several GB of CUDA libraries on Linux
#   ARGS='...'               arguments for `fedledger run` or `experiment`, pytest, `forge test` or benchmarks/bench.py
#   SEED, ROUNDS, KILLS      for `make soak`: 0, 300 and 100 by default
#   IMAGE=NAME               for `make test-compose`: test this image, and build none

BIN := .venv/bin
PIP := bin/pip install --disable-pip-version-check
INSTALL := .venv/$(PIP) --constraint constraints.txt
FLOWER := .venv/flower
TOOLS := $(BIN)/python contracts/tools.py
CANDIDATES := $(or $(PYTHON),python3 python3.14 python3.13 python3.12 python3.11)

.PHONY: run experiment test test-compose lint test-contract slither contract soak bench

run: .venv/installed
	@$(BIN)/fedledger run $(ARGS)

experiment: .venv/installed
	@$(BIN)/fedledger experiment examples/experiments/first.toml $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

test-compose: .venv/installed-dev
	$(if $(IMAGE),,TORCH_INDEX='$(TORCH_INDEX)' docker compose build)
	$(if $(IMAGE),FEDLEDGER_IMAGE='$(IMAGE)') $(BIN)/pytest tests/compose/scenarios.py $(ARGS)

# Needs root, iproute2 and nftables.
.PHONY: test-namespaces
test-namespaces: .venv/installed-dev
	$(BIN)/pytest tests/namespaces/test_deployment.py $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python benchmarks/soak.py $(if $(SEED),--seed $(SEED)) $(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(KILLS),--kills $(KILLS))

# Linux only. Flower gets an environment of its own, with the version of Ray that it asks for.
bench: .venv/installed-dev $(FLOWER)/requirements.txt
	@$(BIN)/python benchmarks/bench.py --flower $(FLOWER)/bin/python $(ARGS)

$(FLOWER)/requirements.txt: benchmarks/flower/requirements.txt | $(BIN)/pip
	@echo "Installing Flower into $(FLOWER) (first use only)" >&2
	@$(BIN)/python -m venv $(FLOWER)
	@$(FLOWER)/$(PIP) --no-deps $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)') $$(grep ^torch= $<) >&2
	@$(FLOWER)/$(PIP) --quiet --requirement $< >&2
	@cp $< $@

# Pyright runs on Node.js. With ours on its path, it does not download another.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	node=$$($(BIN)/python -P -c 'from fedledger.network.programs import node; print(node().parent)') && \
		PATH="$$node:$$PATH" PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright
	$(BIN)/lint-imports
	$(TOOLS) solhint --max-warnings 0 '*.sol' 'test/*.sol'

# The Forge tests deploy the compiled copy.
test-contract: contract
	$(TOOLS) forge test $(ARGS)

slither: .venv/installed
	$(TOOLS) slither --fail-medium

contract: .venv/installed
	$(BIN)/python contracts/build.py

# Torch goes first, so that nothing else picks its version or its index. Its dependencies come with the rest.
.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing fedledger and its dependencies into .venv (first use only)" >&2
	@$(INSTALL) --no-deps $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)') torch >&2
	@$(INSTALL) --editable . >&2
	@$(BIN)/python -m compileall -q *.py $(dir $(wildcard */__init__.py))
	@touch $@

.venv/installed-dev: .venv/installed
	@$(INSTALL) --editable '.[dev]' >&2
	@touch $@

$(BIN)/pip:
	@for python in $(CANDIDATES) ""; do \
		"$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break; \
	done; \
	if [ -z "$$python" ]; then \
		echo "error: Python 3.11 or later is needed (tried: $(CANDIDATES)). Install it, or name it with PYTHON=PATH."; \
		echo "  Debian 12+, Ubuntu 24.04+:  sudo apt install python3 python3-venv"; \
		echo "  Ubuntu 22.04:               sudo apt install python3.11 python3.11-venv"; \
		echo "  Fedora, RHEL:               sudo dnf install python3.12"; \
		echo "  macOS:                      brew install python@3.13"; \
		exit 2; \
	fi >&2; \
	if ! "$$python" -c 'import ensurepip, venv' 2>/dev/null; then \
		version=$$("$$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])'); \
		echo "error: $$python has no venv module. Install it with: sudo apt install python$$version-venv"; \
		exit 2; \
	fi >&2; \
	"$$python" -m venv .venv
