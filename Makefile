# Every target makes the virtual environment that it needs.
PYTHON ?= python3
BACKENDS ?= tensorflow jax torch
WORKERS ?= 2
PIP_OPTIONS ?=

export TF_CPP_MIN_LOG_LEVEL ?= 2

PYTEST = pytest -q -n $(WORKERS) --dist worksteal

# The folders and files, anywhere under tests/, that depend most on the versions of JAX and Keras:
# the private names, the step's numbers in each mode, dry runs, and scores.
INTERNALS = keras test_reports.py test_modes.py test_compute_gradients.py test_scores.py
find_tests = $(or $(shell find tests -name $(1)),$(error INTERNALS lists $(1), which is not in tests/))

.PHONY: demo test test-rest $(BACKENDS:%=test-%) test-release lint bench
.PHONY: test-oldest test-oldest-jax test-oldest-jax-internals

demo: .venv-demo/ready
	.venv-demo/bin/gradcb examples/train.py
	.venv-demo/bin/gradcb --repair examples/train.py || [ $$? = 1 ]  # 1 means that it found a problem.

test: .venv/ready
	set -e; for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend .venv/bin/$(PYTEST) --ignore tests/release -m first; \
	done
	KERAS_BACKEND=tensorflow .venv/bin/$(PYTEST) tests/release -m "not slow"

test-rest: .venv/ready
	set -e; for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend .venv/bin/$(PYTEST) --ignore tests/release -m "not first"; \
	done
	KERAS_BACKEND=tensorflow .venv/bin/$(PYTEST) tests/release -m slow

$(BACKENDS:%=test-%): test-%: .venv/ready
	KERAS_BACKEND=$* .venv/bin/$(PYTEST) --ignore tests/release

test-release: .venv/ready
	KERAS_BACKEND=tensorflow .venv/bin/$(PYTEST) tests/release

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-oldest: .venv-oldest/ready test-oldest-jax
	KERAS_BACKEND=tensorflow .venv-oldest/bin/$(PYTEST) --ignore tests/release

test-oldest-jax: .venv-oldest-jax/ready
	KERAS_BACKEND=jax .venv-oldest-jax/bin/$(PYTEST) --ignore tests/release

test-oldest-jax-internals: .venv-oldest-jax/ready
	KERAS_BACKEND=jax .venv-oldest-jax/bin/$(PYTEST) $(foreach name,$(INTERNALS),$(call find_tests,$(name)))

bench: .venv/ready
	set -e; for backend in $(BACKENDS); do for script in speed scale depth survey recovery_cost; do \
		KERAS_BACKEND=$$backend .venv/bin/python benchmarks/$$script.py; \
	done; done
	set -e; for backend in $(BACKENDS); do \
		for command in pairs "pairs --trial-steps 100 --after-fit" grid models time \
			"runs examples" cost; do \
			KERAS_BACKEND=$$backend .venv/bin/python -m benchmarks.diagnosis $$command; \
		done; \
	done
	set -e; for collection in reports later last; do \
		KERAS_BACKEND=torch .venv/bin/python -m benchmarks.diagnosis runs $$collection; \
	done
	set -e; for collection in pairs several_faults unseen reports later last examples; do \
		KERAS_BACKEND=torch .venv/bin/python -m benchmarks.repair $$collection; \
	done
	set -e; for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend .venv/bin/python -m benchmarks.waits; \
	done
	KERAS_BACKEND=torch .venv/bin/python benchmarks/speed.py --jit-compile --only-ours tiny mlp
	KERAS_BACKEND=torch .venv/bin/python benchmarks/step_profile.py --jit-compile
	set -e; for backend in jax torch; do for options in tiny "mlp --histograms --steps 60"; do \
		KERAS_BACKEND=$$backend .venv/bin/python benchmarks/step_profile.py $$options; \
	done; done
	KERAS_BACKEND=torch .venv/bin/python benchmarks/growth.py
	KERAS_BACKEND=jax .venv/bin/python benchmarks/slow_data.py
	.venv/bin/python benchmarks/long_log.py
	KERAS_BACKEND=jax .venv/bin/python benchmarks/recovery.py
	KERAS_BACKEND=tensorflow .venv/bin/python benchmarks/recovery_healthy.py
	KERAS_BACKEND=tensorflow .venv/bin/python benchmarks/harm.py

.venv-demo/ready: setup.cfg
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q $(PIP_OPTIONS) -e ".[examples]"
	touch $@

.venv/ready: setup.cfg tests/requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q $(PIP_OPTIONS) -e ".[dev]" -r tests/requirements.txt
	touch $@

.venv-oldest/ready: setup.cfg tests/oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q $(PIP_OPTIONS) -e ".[dev]" -c tests/oldest.txt
	touch $@

.venv-oldest-jax/ready: setup.cfg tests/oldest-jax.txt
	$(PYTHON) -m venv .venv-oldest-jax
	.venv-oldest-jax/bin/pip install -q $(PIP_OPTIONS) -e ".[dev]" -r tests/oldest-jax.txt
	touch $@
