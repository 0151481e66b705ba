PYTHON ?= python3
# `make run VENV=` uses the active environment (conda, say) and installs nothing.
VENV ?= .venv
PROFILE ?= quick
NB ?=
DEVICE ?= None
LAB_OPTIONS ?=

BIN := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
RUN := $(if $(VENV),$(VENV)/$(BIN)/python,$(PYTHON)) -m
SETUP := $(if $(VENV),$(VENV)/.installed)

.PHONY: run report lint check test figures verify lab bench gpu-check families rehearse test-browser

run: $(SETUP)
	$(RUN) lab.tools.execute --profile "$(PROFILE)" $(NB)

# Paths reach the shell through the environment, so that any character in them stays text.
REPORT_TEXTS := FOLDER OUTPUT LABELS UNLABELLED IGNORE BACKBONE SIZE EPOCHS DEVICE
unexport $(REPORT_TEXTS)
$(foreach name,$(REPORT_TEXTS),$(eval report: export REPORT_$(name) := $$(value $(name))))
option = $${REPORT_$(1):+"--$(2)=$$REPORT_$(1)"}
report: $(if $(VENV),$(VENV)/.core)
	@test -n "$$REPORT_FOLDER" && test -n "$$REPORT_OUTPUT" || \
	{ echo "usage: make report FOLDER=photos OUTPUT=results" >&2; exit 2; }
	@test "$$REPORT_DEVICE" != None || REPORT_DEVICE=; \
	$(RUN) orderless report $(call option,LABELS,labels) $(call option,UNLABELLED,unlabelled) \
	$(call option,IGNORE,ignore) $(call option,BACKBONE,backbone) $(call option,SIZE,size) \
	$(call option,EPOCHS,epochs) $(call option,DEVICE,device) -- "$$REPORT_FOLDER" "$$REPORT_OUTPUT"

lint: $(SETUP)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(if $(VENV),$(VENV)/$(BIN)/)lint-imports --no-cache

check: lint
	OMP_NUM_THREADS=1 $(RUN) pytest -q --numprocesses 2 --dist worksteal -m "not slow"

test: lint
	$(RUN) pytest -q --numprocesses 2 --dist worksteal
	$(RUN) lab.tools.execute --profile quick --jobs 2

# Needs chromium on the PATH. Its screenshots go to build/browser/.
test-browser: $(SETUP)
	$(if $(VENV),$(RUN) pip install --quiet --editable ".[browser]")
	$(RUN) pytest -q tests/browser

families: $(SETUP)
	$(RUN) lab.tools.families

rehearse: $(SETUP)
	PYTHONPATH=tests/rehearsal $(RUN) rehearse $(NB)

figures: $(SETUP)
	$(RUN) lab.tools.redraw
	$(RUN) lab.tools.manual

verify: $(SETUP)
	$(RUN) lab.tools.verify $(NB)

# Served from the root, or the notebooks' links to figures/ and docs/ lead nowhere.
lab: $(SETUP) yours/13_your_images.ipynb
	$(RUN) jupyterlab --notebook-dir=. notebooks/00_tour.ipynb $(LAB_OPTIONS) \
	--ContentsManager.pre_save_hook=lab.tools.saving.without_traces_of_reading

# A copy for a reader's own photos, which git ignores and make never replaces.
yours/13_your_images.ipynb:
	mkdir -p yours
	cp notebooks/13_your_images.ipynb $@

# Stops glibc from handing large blocks back, which charges page faults to operators at random.
bench: $(SETUP)
	MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=1000000000 \
	$(RUN) orderless.lab.script notebooks/14_speed.py retrain=True device=$(DEVICE)

# With VENV=, the package need not be installed.
gpu-check: $(SETUP)
	PYTHONPATH="$(CURDIR)/lib:$(CURDIR)/notebooks$${PYTHONPATH:+:$$PYTHONPATH}" $(RUN) lab.tools.gpu_check

# All that a report needs.
$(VENV)/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "orderless needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --editable ".[heic]"
	touch $@

$(VENV)/.installed: $(VENV)/.core
	$(RUN) pip install --editable ".[heic,test]"
	touch $@
