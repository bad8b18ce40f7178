# SPDX-License-Identifier: GPL-2.0-or-later

PYTHON ?= python3
PREFIX ?= /opt/qemu-cp
PROGRAMS := qemu-system-x86_64 qemu-img qemu-nbd cp/tools/qemu-cp
MEASURE_GUEST := build/measure-guest
VENV := build/venv/bin
PYTEST := $(VENV)/pytest -q --numprocesses=logical --maxprocesses=4 --dist=loadgroup

.PHONY: all setup ready install deb stock demo bench soak fuzz lint check clean
.PHONY: check-upstream check-asan soak-native
.NOTPARALLEL:

all: build/out/build.ninja build/venv/stamp
	@scripts/qemu-tree apply
	ninja -C build/out $(PROGRAMS) cp-plugins contrib-plugins
	@$(MAKE) --silent -C guest O="$(CURDIR)/build/guest"
	@ln -sf $(addprefix out/,$(PROGRAMS)) out/cp/plugins venv/bin/qemu-lab build/
	@ln -sfn ../../contrib/plugins build/plugins/contrib
	@$(MAKE) --silent $(MEASURE_GUEST)/initrd || \
	    echo "qemu-lab measure will not work: its guest needs Debian's kernel" >&2

$(MEASURE_GUEST)/vmlinuz: scripts/measure-kernel scripts/fetch-kernel
	scripts/measure-kernel $(@D)
	@touch $@

$(MEASURE_GUEST)/initrd: $(MEASURE_GUEST)/vmlinuz build/guest/measure/init
	cp build/guest/measure/init $(@D)/root
	cd $(@D)/root && ls | cpio --quiet -o -H newc -R 0:0 >../initrd

build/out/build.ninja:
	./configure

build/venv/stamp: scripts/requirements.txt pyproject.toml
	$(PYTHON) -m venv build/venv
	$(VENV)/pip install --quiet --disable-pip-version-check -r $< -e .
	@touch $@

setup:
	@scripts/install-packages

ready: setup build/venv/stamp all $(MEASURE_GUEST)/initrd

install: ready
	packaging/install "$(DESTDIR)$(PREFIX)"

deb: ready
	@packaging/deb build

# The same QEMU without our patches.
stock: ready build/stock/out/build.ninja
	ninja -C build/stock/out qemu-system-x86_64

build/stock/out/build.ninja:
	scripts/qemu-tree stock build/stock/qemu
	scripts/configure-qemu build/stock/qemu build/stock/out

demo: ready
	@PYTHONPATH=tests $(VENV)/python -m demo

bench: ready $(if $(filter unpatched,$(or $(PARTS),unpatched)),stock)
	ninja -C build/out cp-bench
	@PYTHONPATH=tests $(VENV)/python -m bench $(PARTS)

soak: ready
	@PYTHONPATH=tests $(VENV)/python -m soak $(or $(MINUTES),30) $(SEED)

soak-native: ready
	@PYTHONPATH=tests $(VENV)/python -m soak_native $(or $(MINUTES),60) $(SEED)

fuzz: ready
	@scripts/fuzz

lint: ready
	PATH="$(CURDIR)/$(VENV):$$PATH" scripts/lint

check: lint
	ninja -C build/out cp-unit-tests cp-block-tests cp-engine-tests
	PYTHONPATH=tests $(VENV)/python -m rig
	@$(PYTEST)

check-upstream: stock
	@PYTHONPATH=tests $(VENV)/python -m upstream

check-asan: ready build/asan/build.ninja
	ninja -C build/asan $(PROGRAMS) cp-plugins contrib-plugins
	@ln -sfn ../../contrib/plugins build/asan/cp/plugins/contrib
	@scripts/with-asan $(PYTEST) -m 'not measures_memory' $(TESTS)

build/asan/build.ninja:
	scripts/configure-qemu build/qemu build/asan --enable-asan --disable-debug-info

clean:
	rm -rf build/out build/asan build/stock $(addprefix build/,$(notdir $(PROGRAMS)) plugins)
