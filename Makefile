# SPDX-License-Identifier: GPL-2.0-or-later

PYTHON ?= python3
PROGRAMS := qemu-system-x86_64 qemu-img cp/tools/qemu-cp
VENV := build/venv/bin

.PHONY: all setup ready demo bench fuzz lint check clean
.NOTPARALLEL:

all: build/out/build.ninja build/venv/stamp
	@scripts/qemu-tree apply
	ninja -C build/out $(PROGRAMS) cp-plugins
	@$(MAKE) --silent -C guest O="$(CURDIR)/build/guest"
	@ln -sf $(addprefix out/,$(PROGRAMS)) out/cp/plugins venv/bin/qemu-lab build/

build/out/build.ninja:
	./configure

build/venv/stamp: scripts/requirements.txt lab/pyproject.toml
	$(PYTHON) -m venv build/venv
	$(VENV)/pip install --quiet --disable-pip-version-check -r $< -e lab
	@touch $@

setup:
	@scripts/install-packages

ready: setup build/venv/stamp all

demo: ready
	@PYTHONPATH=tests $(VENV)/python -m demo

bench: ready
	ninja -C build/out cp-bench
	@PYTHONPATH=tests $(VENV)/python -m bench $(PARTS)

fuzz: ready
	@scripts/fuzz

lint: ready
	PATH="$(CURDIR)/$(VENV):$$PATH" scripts/lint

check: lint
	ninja -C build/out cp-unit-tests
	PYTHONPATH=tests $(VENV)/python -m rig
	@$(VENV)/pytest -q --numprocesses=logical --maxprocesses=4 --dist=loadgroup

clean:
	rm -rf build/out $(addprefix build/,$(notdir $(PROGRAMS)) plugins)
