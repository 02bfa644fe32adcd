#!/bin/sh
# Builds the C library as one object file in which only gpudev_* is global, so that a static
# link has no conflicting Rust symbols, even with another Rust library.
# Usage: cargo-object.sh CHECKOUT PROFILE WORK-DIRECTORY OBJECT DEPFILE
set -eu
checkout=$1 profile=$2 work=$3 object=$4 depfile=$5
target=${CARGO_TARGET_DIR:-$work}
archive=$target/$(echo "$profile" | sed 's/^dev$/debug/')/libgpudev

cargo rustc --quiet --manifest-path "$checkout/ffi/Cargo.toml" --lib --crate-type staticlib \
    --profile "$profile" --target-dir "$target"

mkdir -p "$work"
sed -En 's/^(int |const char \*)(gpudev_\w+)\(.*/\2/p' "$checkout/ffi/include/gpudev.h" >"$work/exports"
sed 's/^/--undefined=/' "$work/exports" >"$work/roots"
ld --relocatable --gc-sections --force-group-allocation "@$work/roots" "$archive.a" -o "$object"
# objcopy would turn the weak references of discarded sections into strong ones, so they are stripped.
readelf --symbols --wide "$object" | awk '$7 == "UND" { print $8 }' >"$work/imports"
objcopy --keep-global-symbols="$work/exports" --strip-unneeded-symbols="$work/imports" \
    --remove-section=.llvmbc --remove-section=.llvmcmd "$object"
{ printf '%s: %s' "$object" "$checkout/Cargo.lock" | sed 's/ /\\ /2g'; cut -d: -f2- "$archive.d"; } >"$depfile"
