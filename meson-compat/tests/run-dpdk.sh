#!/usr/bin/env bash
# Runs the DPDK programs that the Makefile built, on GPUDEV_TEST_DEVICE. The loader must find the
# libraries and the driver, and PATH dpdk-test-gpudev.
# Usage: run-dpdk.sh BUILD [EAL-OPTIONS]
set -euo pipefail
build=$1 frames=$(dirname "$0")/frames.py device=${GPUDEV_TEST_DEVICE:-cpu}
eal=(--no-huge -m 256 --no-pci --no-shconf --no-telemetry --log-level=3 "${@:2}")
vdev=gpu_rs0,device=$device
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# It exits 0 even when a test fails.
timeout 120 dpdk-test-gpudev "${eal[@]}" -d librte_gpu_rs.so --vdev "$vdev" | tee "$scratch/log" | grep TEST:
[[ $(grep -c 'TEST: PASSED' "$scratch/log") == 5 ]]

timeout 120 "$build/driver" "${eal[@]}" -d librte_gpu_rs.so --vdev "$vdev"
timeout 120 "$build/driver-linked" "${eal[@]}" --vdev "$vdev,list_status=gpu"
timeout 120 "$build/mbuf" "${eal[@]}"
timeout 120 "$build/mbuf_pool" "${eal[@]}"

python3 "$frames" write "$scratch/in.pcap"
timeout 120 "$build/forward" "${eal[@]}" --vdev "net_pcap0,rx_pcap=$scratch/in.pcap" \
    --vdev "net_pcap1,tx_pcap=$scratch/out.pcap" -- "$device" 1
python3 "$frames" check "$scratch/out.pcap"
