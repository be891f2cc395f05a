# Each target makes its own virtual environment on first use.
PYTHON ?= python3

comma := ,
CUTLASS_TYPES := f32_f32_f16 f32_f32_f32 f32_f32_bf16 f16_f16_f16 f64_f64_f64 cf32_cf32_cf32
CUTLASS_OPERATIONS := $(subst $() ,$(comma),$(addprefix linear_combination_,$(CUTLASS_TYPES)))

.PHONY: profile test lint check

profile: .venv-profile/installed
	@mkdir -p build
	.venv-profile/bin/opforge profile --kernels=$(CUTLASS_OPERATIONS) --providers=opforge,cutlass \
		--m=16 --n=512 --partitions=8,64 --report=build/profile.html $(ARGS)

# The tests start hundreds of interpreters, and without bytecode files each would compile opforge anew.
test: export PYTHONDONTWRITEBYTECODE =
test: .venv/installed
	.venv/bin/pytest -n auto --maxprocesses=8 --dist=worksteal $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

check: .venv/installed
	.venv/bin/opforge check $(ARGS)

.venv-profile/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[cutlass]'
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[cutlass,test,lint]'
	touch $@
