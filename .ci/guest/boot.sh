#!/usr/bin/env bash
# Boots Linux under QEMU with the directory $1 as /tests, and runs the shell script /tests/run.
# Fails if that script fails or a test skips. The guest's NICs are connected only to each other.
set -euo pipefail
test_directory=$1
script_directory=$(dirname "$0")
tools=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}/guest
root=$(mktemp -d)
trap 'rm -rf "$root" "$root".{cpio,log}' EXIT

run_qemu() {
    # The timeout only ends a guest that hangs: CPU load can make a run many times slower.
    LD_LIBRARY_PATH=$tools/qemu/usr/lib/x86_64-linux-gnu:$tools/qemu/lib/x86_64-linux-gnu \
        timeout --foreground 3600 "$tools/qemu/usr/bin/qemu-system-x86_64" "$@"
}

# The cache holds only the libraries that were missing from the machine that filled it.
run_qemu --version >/dev/null 2>&1 || bash "$script_directory/download.sh" "$tools"
kernel_directory=$(echo "$tools"/kernel/usr/lib/modules/*)

mkdir -p "$root"/{bin,dev,modules,usr/bin}
cp "$tools/busybox/bin/busybox" "$root/bin"
cp "$script_directory/init" "$root"
cp -r "$test_directory" "$root/tests"
for tool in ethtool ip mount ping prlimit setpriv tc unshare; do
    cp "$(command -v "$tool")" "$root/usr/bin"
done
{ ldd "$root"/usr/bin/* "$root"/tests/* 2>/dev/null || true; } | grep -oP '\s\K/\S+(?= \(0x)' | sort -u |
    xargs cp --parents --dereference --target-directory "$root"

# The numeric prefix loads each module after its dependencies.
modprobe --dirname "$tools/kernel/usr" --set-version "${kernel_directory##*/}" --config /dev/null --show-depends --all \
    igb virtio_net vmxnet3 veth bridge 8021q vxlan geneve ip_gre ipip sch_tbf |
    awk '$1 == "insmod" && !seen[$2]++ { print 100 + NR, $2 }' |
    while read -r index module; do
        xz --decompress --stdout "$module" >"$root/modules/$index-$(basename "$module" .xz)"
    done

nic_options=()
nic_count=0
# Adds a NIC named $1 of the model $2 to the hub $3. igb needs a PCIe root port of its own.
add_nic() {
    local mac_address
    nic_count=$((nic_count + 1))
    printf -v mac_address '52:54:00:00:00:%02x' "$nic_count"
    echo "$mac_address $1" >>"$root/tests/nics"
    nic_options+=(
        -netdev "hubport,id=$1,hubid=$3"
        -device "pcie-root-port,id=slot$nic_count,chassis=$nic_count"
        -device "$2,netdev=$1,mac=$mac_address,bus=slot$nic_count,romfile="
    )
}

# virtio-net has AF_XDP zero-copy only if it uses the DMA API, which iommu_platform selects.
virtio='virtio-net-pci,disable-legacy=on,iommu_platform=on'
hub_index=0
for port in igb0=igb igb1=igb "virtio0=$virtio" "virtio1=$virtio" vmxnet0=vmxnet3; do
    hub_index=$((hub_index + 1))
    add_nic "${port%%=*}" "${port#*=}" "$hub_index"
    add_nic "${port%%=*}-peer" "$virtio" "$hub_index"
done

(cd "$root" && find . | cpio --quiet --create --format newc) >"$root.cpio"
# The kernel's watchdogs would mistake CPU load on the host for a lockup.
run_qemu -accel tcg -machine q35 -cpu Nehalem -smp 2 -m 2G -nodefaults -no-user-config -no-reboot \
    -L "$tools/qemu/usr/share/qemu" -L "$tools/qemu/usr/share/seabios" -display none -serial stdio \
    -kernel "$kernel_directory/vmlinuz" -initrd "$root.cpio" "${nic_options[@]}" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nowatchdog tsc=reliable
        rcupdate.rcu_expedited=1 rcupdate.rcu_cpu_stall_suppress=1 init_on_alloc=0 cryptomgr.notests' \
    </dev/null 2>&1 | sed -u 's/\r//; /hub .* is not connected to host network/d' | tee "$root.log"

grep -qx 'guest exit status: 0' "$root.log" || { echo "the tests failed in the guest" >&2; exit 1; }
if grep -E 'skipped [^ ]+: ' "$root.log" >&2; then
    echo "no test may skip in the guest" >&2
    exit 1
fi
