#!/usr/bin/env bash
# Downloads QEMU, a kernel and busybox from Debian, and unpacks them into the directory $1.
# Nothing is installed: a package from trixie would replace the machine's libc.
set -euo pipefail
output_directory=$1
apt_directory=$(mktemp -d)
trap 'rm -rf "$apt_directory" "$output_directory.partial"' EXIT
mkdir -p "$apt_directory"/{lists/partial,archives/partial,sources.d} "$output_directory.partial"

# shellcheck disable=SC2016 # apt expands the field.
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' 'Component: main' | sed -n 1p)
[[ -n $mirror ]] || { echo "apt has no source for Debian 12 (bookworm)" >&2; exit 1; }

# Points the private apt configuration at the given suites.
select_suites() {
    printf "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror %s main\n" "$@" \
        >"$apt_directory/sources.list"
    run_apt apt-get update -qq --error-on=any
}

run_apt() {
    "$1" -o Dir::Etc::SourceList="$apt_directory/sources.list" -o Dir::Etc::SourceParts="$apt_directory/sources.d" \
        -o Dir::State::Lists="$apt_directory/lists" -o Dir::Cache="$apt_directory" \
        -o APT::Sandbox::User=root -o Debug::NoLocking=1 -o Acquire::Retries=3 "${@:2}"
}

# Moves the contents of the downloaded packages into the subdirectory $1.
unpack_packages() {
    for package in *.deb; do
        dpkg -x "$package" "$output_directory.partial/$1"
        rm "$package"
    done
}

cd "$apt_directory/archives"
# Debian 12's own QEMU 7.2 has no igb model. This also downloads the libraries that the machine lacks.
select_suites bookworm bookworm-backports
run_apt apt-get install -qq -y --download-only --reinstall --no-install-recommends \
    -t bookworm-backports qemu-system-x86 qemu-system-data seabios >/dev/null
unpack_packages qemu
run_apt apt-get download -qq busybox-static
unpack_packages busybox

# igb has AF_XDP zero-copy from Linux 6.14. The image and its modules may be separate packages.
select_suites trixie-backports
mapfile -t kernel_packages < <(run_apt apt-cache -o Dir::State::status=/dev/null depends --recurse --important linux-image-amd64 |
    grep -E '^linux-(image|binary|modules|base)-[0-9]')
run_apt apt-get download -qq "${kernel_packages[@]}"
unpack_packages kernel
depmod --basedir "$output_directory.partial/kernel/usr" "$(ls "$output_directory.partial/kernel/usr/lib/modules")"

rm -rf "$output_directory"
mv "$output_directory.partial" "$output_directory"
