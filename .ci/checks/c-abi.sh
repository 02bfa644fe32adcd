#!/usr/bin/env bash
# The C library and the DPDK driver, installed and then used as a user would.
set -euo pipefail
trap 'echo "failed at line $LINENO" >&2' ERR
checkout=$PWD work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
prefix=$work/prefix build=$work/c
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}

check_hello() {
    [[ $(timeout 60 "$1") == 'hello world !' ]]
}

# DPDK's driver headers are only in its source package.
dpdk_version=$(dpkg-query -Wf '${source:Version}' libdpdk-dev)
dpdk_source=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}/dpdk-$dpdk_version
if [[ ! -f $dpdk_source/VERSION ]]; then
    mkdir -p "$work"/apt/{lists/partial,sources} "$dpdk_source"
    sed 's/^Types: deb$/Types: deb-src/' /etc/apt/sources.list.d/debian.sources >"$work/apt/sources/debian.sources"
    apt=(apt-get -qq "-oDir::Etc::SourceParts=$work/apt/sources" "-oDir::State::Lists=$work/apt/lists"
        "-oDir::Cache=$work/apt" -oAPT::Sandbox::User=root)
    (cd "$work/apt" && "${apt[@]}" update && "${apt[@]}" source --download-only dpdk)
    tar -xf "$work"/apt/dpdk_*.orig.tar.xz -C "$dpdk_source" --strip-components=1
fi

echo '-- install'
ffi/generate-header --verify
meson setup "$work/meson" meson-compat --prefix "$prefix" --libdir lib --werror \
    "-Ddpdk_source=$dpdk_source" >/dev/null
meson install -C "$work/meson" --quiet

echo '-- subproject'
cp -r meson-compat/tests/consumer examples/c/hello.c "$work"
mkdir "$work/consumer/subprojects"
mv "$work/hello.c" "$work/consumer"
ln -s "$checkout/meson-compat" "$work/consumer/subprojects/gpudev"
meson setup "$work/by-meson" "$work/consumer" >/dev/null
meson compile -C "$work/by-meson" >/dev/null
check_hello "$work/by-meson/hello"

export PKG_CONFIG_PATH=$prefix/lib/pkgconfig LD_LIBRARY_PATH=$prefix/lib LIBRARY_PATH=$prefix/lib

echo '-- CMake'
cmake -S "$work/consumer" -B "$work/by-cmake" >/dev/null
cmake --build "$work/by-cmake" >/dev/null
check_hello "$work/by-cmake/hello"

echo '-- headers and symbols'
strict=(-Wall -Wextra -pedantic -Werror -fsyntax-only "-I$prefix/include")
read -ra dpdk_flags < <(pkg-config --cflags libdpdk | sed 's/-I/-isystem /g')
cc -std=c99 "${strict[@]}" -x c "$prefix/include/gpudev.h"
c++ -std=c++17 "${strict[@]}" -x c++ "$prefix/include/gpudev.h"
cc -std=gnu99 "${strict[@]}" "${dpdk_flags[@]}" -x c "$prefix/include/gpudev_mbuf.h"
c++ -std=c++17 "${strict[@]}" "${dpdk_flags[@]}" -x c++ "$prefix/include/gpudev_mbuf.h"
[[ $(pkg-config --modversion gpudev) == "$(cargo pkgid -p gpudev-ffi | sed 's/.*@//')" ]]
[[ $(objdump -p "$prefix/lib/libgpudev.so") == *SONAME*libgpudev.so.0* ]]
declared=$(grep -Ev '^( *\*|static)' "$prefix/include/gpudev.h" | grep -o 'gpudev_[a-z0-9_]*(' | tr -d '(' | sort)
diff <(echo "$declared") <(nm -Dj --defined-only "$prefix/lib/libgpudev.so" | sort)
diff <(echo "$declared") <(nm -gj --defined-only "$prefix/lib/libgpudev.a" | sort)
python3 ffi/check_docs.py "$prefix"/include/gpudev*.h

echo '-- C tests'
make -s -j2 -C meson-compat/tests "BUILD=$build" all "$build/driver-static"
check_hello "$build/hello"
for test in "$build"/{shared,static}-*; do
    timeout 600 valgrind -q --fair-sched=yes --error-exitcode=1 \
        --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite "$test"
done

echo '-- programs built with the released headers'
meson-compat/tests/run-released.sh "$work/released"

echo '-- DPDK'
meson-compat/tests/run-dpdk.sh "$build"
timeout 120 "$build/driver-static" --no-huge --no-pci --no-shconf --no-telemetry --log-level=3 \
    --vdev gpu_rs0,device=cpu
make -s -j2 -C benches/peers "BUILD=$build" "$build"/peer-dpdk-{memory,packets}

echo '-- sweep'
cargo build -q -p gpudev-cli -p l2fwd_gpu
"$CARGO_TARGET_DIR/debug/gpudev" bench --device cpu --sweep --json --runs 1 --milliseconds 10 \
    --only 'replay, burst 33' --only 'replay, queues 2' >"$work/sweep.json"
timeout 300 scripts/sweep.py "$work/sweep.json" --device cpu --programs "$build" \
    --forwarder "$CARGO_TARGET_DIR/debug/l2fwd_gpu" >"$work/others.json"
[[ $(grep -c '"median"' "$work/others.json") == 16 ]]
