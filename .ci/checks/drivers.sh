#!/usr/bin/env bash
# Runs the forwarder's live-port tests under QEMU: on the igb, virtio-net and vmxnet3 drivers, and
# with the tunnels, VLANs and XDP features that the machine's own kernel may lack.
set -euo pipefail
cd "$(dirname "$0")/../.."
test_directory=$(mktemp -d)
trap 'rm -rf "$test_directory"' EXIT

cargo test -p l2fwd_gpu --bin l2fwd_gpu --test live --no-run --message-format json-render-diagnostics |
    jq -r 'select(.executable) | "\(.target.name)\(if .profile.test then "-tests" else "" end) \(.executable)"' |
    while read -r name executable; do
        strip -o "$test_directory/$name" "$executable"
    done

# The filters select the NIC tests, and the veth tests that an older or smaller kernel skips.
cat >"$test_directory/run" <<'END'
/tests/l2fwd_gpu-tests --test-threads 1 live::
/tests/live-tests --test-threads 1 nics:: tags:: tunnels:: jumbo outgrows_its_xdp_buffer unsegmented --skip qdisc_backlog
# A veth can reorder frames that its qdisc dequeues on different CPUs.
taskset 1 /tests/live-tests --test-threads 1 slow_port qdisc_backlog
END
bash .ci/guest/boot.sh "$test_directory"
