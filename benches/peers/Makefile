# Builds the DPDK and LLVM comparison benchmarks: make -C benches/peers BUILD=DIRECTORY
# DPDK is whichever pkg-config finds.
BUILD ?= ../../target/peers
CUDA_HOME ?= /usr/local/cuda
LLVM ?= /usr/lib/llvm-15

CXXFLAGS = -std=c++17 -O3 -Wall -Wextra -Werror
DPDK = -DALLOW_EXPERIMENTAL_API $(shell pkg-config --cflags libdpdk)
DPDK_LIBS = $(shell pkg-config --libs libdpdk)

all: $(addprefix $(BUILD)/peer-,dpdk-memory dpdk-packets omp)

$(BUILD):
	mkdir -p $@

$(BUILD)/peer-dpdk-memory: dpdk_memory.cpp report.hpp | $(BUILD)
	$(CXX) $(CXXFLAGS) $(DPDK) $< -o $@ $(DPDK_LIBS)

$(BUILD)/swap.o: swap.cu swap.hpp | $(BUILD)
	$(CUDA_HOME)/bin/nvcc -O3 -gencode 'arch=compute_75,code=compute_75' -gencode 'arch=compute_90,code=sm_90' \
		-diag-suppress 1217 -Xcompiler -msse4.2 $(shell pkg-config --cflags-only-I libdpdk) -c $< -o $@

$(BUILD)/peer-dpdk-packets: dpdk_packets.cpp $(BUILD)/swap.o report.hpp swap.hpp
	$(CXX) $(CXXFLAGS) $(DPDK) -isystem $(CUDA_HOME)/include $< $(BUILD)/swap.o -o $@ $(DPDK_LIBS) \
		-L$(CUDA_HOME)/lib -L$(CUDA_HOME)/lib64 -lcudart_static

$(BUILD)/peer-omp: omp.cpp report.hpp | $(BUILD)
	$(CXX) $(CXXFLAGS) $< -o $@ -L$(LLVM)/lib -Wl,-rpath,$(LLVM)/lib -Wl,--no-as-needed -lomptarget -lomp
