# Builds the C tests, examples and benchmarks against the gpudev and the DPDK that pkg-config
# finds: make -C meson-compat/tests BUILD=DIRECTORY [library|dpdk]
BUILD ?= ../../target/c
ROOT = ../..

CFLAGS = -O3 -g -Wall -Wextra -Werror -D_GNU_SOURCE -I$(ROOT)/ffi/tests -pthread
GPUDEV = $(shell pkg-config --cflags --libs gpudev)
GPUDEV_STATIC = $(subst -lgpudev,-l:libgpudev.a,$(shell pkg-config --static --cflags --libs gpudev))
DPDK = -DALLOW_EXPERIMENTAL_API $(shell pkg-config --cflags --libs libdpdk)
# Only the parts of a static DPDK that the driver's test needs.
DPDK_STATIC = -DALLOW_EXPERIMENTAL_API $(shell pkg-config --cflags --libs-only-L libdpdk) \
	-Wl,--whole-archive $(patsubst %,-l:librte_%.a,gpudev bus_pci bus_vdev pci eal telemetry kvargs) \
	-Wl,--no-whole-archive $(shell pkg-config --libs libbsd numa jansson) -lfdt
DRIVER_STATIC = $(shell pkg-config --cflags --libs rte_gpu_rs)

TESTS = $(basename $(notdir $(wildcard $(ROOT)/ffi/tests/*.c)))
HEADERS = $(wildcard $(ROOT)/ffi/*/*.h)
$(shell mkdir -p $(BUILD))

all: library dpdk
library: $(addprefix $(BUILD)/,hello bench-ring $(TESTS:%=shared-%) $(TESTS:%=static-%))
dpdk: $(addprefix $(BUILD)/,forward bench-mbuf mbuf mbuf_pool driver driver-linked)
.PHONY: all library dpdk

$(BUILD)/hello: $(ROOT)/examples/c/hello.c $(HEADERS)
	$(CC) -std=c99 -pedantic $(CFLAGS) $< -o $@ $(GPUDEV)
$(BUILD)/shared-%: $(ROOT)/ffi/tests/%.c $(HEADERS)
	$(CC) -std=c99 -pedantic $(CFLAGS) $< -o $@ $(GPUDEV)
$(BUILD)/static-%: $(ROOT)/ffi/tests/%.c $(HEADERS)
	$(CC) -std=c99 -pedantic $(CFLAGS) $< -o $@ $(GPUDEV_STATIC)
$(BUILD)/bench-ring: $(ROOT)/ffi/benches/ring.c $(HEADERS)
	$(CC) $(CFLAGS) $< -o $@ $(GPUDEV)

$(BUILD)/forward: $(ROOT)/examples/c/forward.c $(HEADERS)
	$(CC) $(CFLAGS) $< -o $@ $(GPUDEV) $(DPDK)
$(BUILD)/bench-mbuf: $(ROOT)/ffi/benches/mbuf.c $(HEADERS)
	$(CC) $(CFLAGS) $< -o $@ $(GPUDEV) $(DPDK)
$(BUILD)/mbuf $(BUILD)/mbuf_pool $(BUILD)/driver: $(BUILD)/%: %.c $(HEADERS)
	$(CC) $(CFLAGS) $< -o $@ $(GPUDEV) $(DPDK)
$(BUILD)/driver: DPDK += -rdynamic -lrte_bus_vdev
$(BUILD)/driver-linked: driver.c $(HEADERS)
	$(CC) $(CFLAGS) -DLINKED $< -o $@ -Wl,--no-as-needed -lrte_gpu_rs $(GPUDEV) $(DPDK)
$(BUILD)/driver-static: driver.c $(HEADERS)
	$(CC) $(CFLAGS) -DLINKED $< -o $@ $(DRIVER_STATIC) $(DPDK_STATIC)
