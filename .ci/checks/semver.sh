#!/usr/bin/env bash
# The Rust API is compatible with the last release, except for the breaks that CHANGELOG.md lists.
# An intended break is listed on the line after its entry, exactly as this check prints it:
#
#   <!-- semver: gpudev inherent_method_missing: Device::adopt -->
set -euo pipefail
release=4a9f7ce version=0.47.0
tool=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}/semver
# Cargo does nothing, and needs no network, if this version is already installed.
cargo install --quiet --locked --root "$tool" "cargo-semver-checks@$version"
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# Converts a report to one line per break, without source locations, which change with every edit.
list_breaks() {
    awk -v crate="$1" '
        /^--- / { lint = $2 == "failure" ? $3 : ""; is_item = 0 }
        is_item && lint && sub(/^  /, "") { print crate, lint, $0 }
        /^Failed in:/ { is_item = 1 }' |
        sed -E 's/,? (previously )?(in|at)( file)? [^ ]+\.rs:[0-9]+//g'
}

for crate in gpudev-kernel gpudev; do
    status=0
    "$tool/bin/cargo-semver-checks" semver-checks --package "$crate" --baseline-rev "$release" \
        --release-type minor --color never >"$scratch/report" || status=$?
    list_breaks "$crate" <"$scratch/report" >"$scratch/$crate.breaks"
    # A failure that reports no break is a failure of the tool or of the build.
    [[ $status == 0 || -s $scratch/$crate.breaks ]] || exit "$status"
done

sort -u "$scratch"/*.breaks >"$scratch/actual"
sed -n 's/^ *<!-- semver: \(.*\) -->$/\1/p' CHANGELOG.md | sort -u >"$scratch/listed"
diff --unchanged-line-format= --old-line-format='not in CHANGELOG.md: <!-- semver: %l -->
' --new-line-format='in CHANGELOG.md, but not a break: %L' "$scratch/actual" "$scratch/listed"
