# SPDX-License-Identifier: GPL-2.0-or-later

PYTHON ?= python3
PREFIX ?= /opt/qemu-cp
# Those that ./configure was given, so this is known only once that has run.
ARCHES = $(filter x86_64 aarch64 riscv64,$(patsubst %-softmmu,%,\
    $(shell sed -n 's/^TARGET_DIRS=//p' build/out/config-host.mak)))
PROGRAMS = $(ARCHES:%=qemu-system-%) qemu-img qemu-nbd cp/tools/qemu-cp
MEASURE_GUEST := build/measure-guest
VENV := build/venv/bin
PYTEST := $(VENV)/pytest -q --numprocesses=logical --maxprocesses=4 --dist=loadgroup
# With SETUP=no, the packages that a goal needs are taken to be there.
install_packages = @$(if $(filter no,$(SETUP)),:,scripts/install-packages)

.PHONY: all programs setup ready for-users install deb stock demo bench soak fuzz
.PHONY: lint check clean check-upstream check-asan soak-native for-tests FORCE
.NOTPARALLEL:
.SECONDARY:

all: programs
	@for arch in $(ARCHES); do \
	    $(MAKE) --silent $(MEASURE_GUEST)/$$arch/initrd || \
	    echo "qemu-lab measure will not run programs for $$arch: its guest needs" \
	         "Debian's kernel, and a compiler with a static C library" >&2; \
	done

programs: build/out/build.ninja build/venv/stamp
	@scripts/qemu-tree apply
	ninja -C build/out $(PROGRAMS) cp-plugins contrib-plugins
	@$(MAKE) --silent build/guest/measure/init
	@ln -sf $(addprefix out/,$(PROGRAMS)) out/cp/plugins venv/bin/qemu-lab build/
	@ln -sfn ../../contrib/plugins build/plugins/contrib

build/guest/measure/init: FORCE
	@$(MAKE) --silent -C guest O="$(CURDIR)/build/guest"

build/guest/%/measure/init: FORCE
	@$(MAKE) --silent -C guest O="$(CURDIR)/build/guest/$*" \
	    CC=$*-linux-gnu-gcc AR=$*-linux-gnu-ar

$(MEASURE_GUEST)/%/vmlinuz: scripts/measure-kernel
	scripts/measure-kernel $* $(@D)

.SECONDEXPANSION:
$(MEASURE_GUEST)/%/initrd: $(MEASURE_GUEST)/%/vmlinuz \
        build/guest/$$(subst x86_64/,,$$*/)measure/init
	cp $(lastword $^) $(@D)/root
	cd $(@D)/root && ls | cpio --quiet -o -H newc -R 0:0 >../initrd

build/out/build.ninja:
	./configure

build/venv/stamp: scripts/requirements.txt pyproject.toml
	$(PYTHON) -m venv build/venv
	$(VENV)/pip install --quiet --disable-pip-version-check -r $< -e .
	@touch $@

build/venv/tests-stamp: scripts/requirements-tests.txt build/venv/stamp
	$(VENV)/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

setup:
	$(install_packages) build measure lab tests

ready: setup build/venv/tests-stamp all
	@$(MAKE) --silent $(MEASURE_GUEST)/x86_64/initrd

for-users:
	$(install_packages) build measure lab
	@$(MAKE) --no-print-directory all

install: for-users
	packaging/install "$(DESTDIR)$(PREFIX)"

deb: for-users
	@packaging/deb build

# The same QEMU without our patches.
stock: ready build/stock/out/build.ninja
	ninja -C build/stock/out qemu-system-x86_64

build/stock/out/build.ninja:
	scripts/qemu-tree stock build/stock/qemu
	scripts/configure-qemu build/stock/qemu build/stock/out

demo:
	$(install_packages) build
	@$(MAKE) --no-print-directory programs ARCHES=x86_64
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

for-tests: ready
	ninja -C build/out cp-unit-tests cp-block-tests cp-engine-tests
	PYTHONPATH=tests $(VENV)/python -m rig

check: lint for-tests
	@$(PYTEST)

check-upstream: stock
	ninja -C build/stock/out qemu-system-aarch64
	@PYTHONPATH=tests $(VENV)/python -m upstream

check-asan: for-tests build/asan/build.ninja
	ninja -C build/asan $(PROGRAMS) cp-plugins contrib-plugins
	@ln -sfn ../../contrib/plugins build/asan/cp/plugins/contrib
	@scripts/with-asan $(PYTEST) -m 'not measures_memory' $(TESTS)

build/asan/build.ninja:
	scripts/configure-qemu build/qemu build/asan --enable-asan

clean:
	rm -rf build/out build/asan build/stock build/qemu-system-* \
	    $(addprefix build/,qemu-img qemu-nbd qemu-cp plugins)
