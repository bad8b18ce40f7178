# This folder needs nothing else of the project.  O is where the results go.
# For another architecture, give its compiler: CC=aarch64-linux-gnu-gcc
#
# SPDX-License-Identifier: MIT

O ?= build
CFLAGS ?= -O2 -g
override CFLAGS += -std=gnu11 -D_GNU_SOURCE -Wall -pthread -fPIC -I.

MACHINE := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine)))
MARK := $(if $(filter aarch64 riscv64,$(MACHINE)),$(MACHINE).o perf.o,x86_64.o)
OBJECTS := $(addprefix $(O)/,checkpoint.o device.o pin.o regions.o $(MARK:%=mark/%))
MEASURE := $(addprefix $(O)/measure/,channel.o files.o init.o program.o)

.PHONY: all
all: $(addprefix $(O)/,libqemucp.a libqemucp.so qemu-cp-guest fuzzer measure/init)

$(O)/%.o: %.c $(wildcard *.h */*.h)
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

$(O)/libqemucp.a: $(OBJECTS)
	rm -f $@
	$(AR) rcs $@ $^

# -z now, since the keeper process of pin.c must not run the dynamic linker.
$(O)/libqemucp.so: $(OBJECTS) $(O)/preload.o
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-z,now,-soname,libqemucp.so -o $@ $^

$(O)/qemu-cp-guest: $(O)/qemu-cp-guest.o $(O)/libqemucp.a
	$(CC) $(CFLAGS) $(LDFLAGS) -static -o $@ $^

$(O)/measure/init: $(MEASURE) $(O)/libqemucp.a
	$(CC) $(CFLAGS) $(LDFLAGS) -static -s -o $@ $^

$(O)/examples/target.o: override CFLAGS += -O0 -fsanitize-coverage=trace-pc
$(O)/fuzzer: $(O)/examples/fuzzer.o $(O)/examples/target.o $(O)/libqemucp.a
	$(CC) $(CFLAGS) $(LDFLAGS) -static -o $@ $^
