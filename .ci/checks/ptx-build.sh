#!/usr/bin/env bash
# Outside the checkout, the Rust example of docs/functions.md builds and runs, and gpudev-build and
# `gpudev compile` produce PTX that links, or an error that contains the fix.
set -euo pipefail
root=$PWD
tools=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}
minimum_version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
target_directory=$(realpath -m "${CARGO_TARGET_DIR:-target}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

[[ -x $tools/rust-$minimum_version/bin/cargo ]] || bash .ci/checks/minimum-rust.sh
[[ -d $tools/rustsrc-$minimum_version ]] ||
    micromamba create -q -y -p "$tools/rustsrc-$minimum_version" -c conda-forge --no-deps "rust-src=$minimum_version"
export GPUDEV_PTX_CACHE=$root/target/ptx-sysroot CARGO_TARGET_DIR=$target_directory/ptx-build-check
export CARGO_TERM_QUIET=true GPUDEV_URL=file://$scratch/origin

extract_file() { # the file name of a code block in the docs
    sed -n "\#^\`\`\`[a-z]* file=$1\$#,/^\`\`\`\$/p" "$root/docs/functions.md" | sed '1d;$d' >"$1"
}

link_function() { # a PTX file
    sed s/gpudev_linked_function/gpudev_thread_function_v1/ "$root/src/ring/ptx/serve.ptx" >"$scratch/serve.ptx"
    [[ -f $scratch/serve.o ]] || "$CUDA_HOME/bin/ptxas" -c -arch=sm_90 "$scratch/serve.ptx" -o "$scratch/serve.o"
    "$CUDA_HOME/bin/ptxas" -c -arch=sm_90 "$1" -o "$scratch/function.o"
    "$CUDA_HOME/bin/nvlink" --warning-as-error -arch=sm_90 "$scratch"/{serve,function}.o -o "$scratch/linked.cubin"
}

expect_error() { # a pattern, then a command
    if "${@:2}" 2>"$scratch/stderr" || ! grep -q -e "$1" "$scratch/stderr"; then
        echo "expected '${*:2}' to fail with '$1':" | cat - "$scratch/stderr" >&2
        exit 1
    fi
}

# Builds the current package, and prints the path of the PTX that its build script wrote.
build_ptx() {
    cargo build --message-format=json-render-diagnostics |
        sed -n 's|.*"out_dir":"\([^"]*/app-[^"]*\)".*|\1/filter.ptx|p'
}

use_minimum_rust() {
    export PATH=$tools/rust-$minimum_version/bin:$PATH
    export RUST_SRC=$tools/rustsrc-$minimum_version/lib/rustlib/src/rust
}

mkdir "$scratch"/{origin,"my app"}
git ls-files -z | xargs -0 cp --parents -t "$scratch/origin"
git -C "$scratch/origin" init -q
git -C "$scratch/origin" add -A
git -C "$scratch/origin" -c user.name=ci -c user.email=ci@localhost commit -qm 'The working tree'

echo 'The example, from a Git dependency'
cd "$scratch/my app"
extract_file setup.sh
bash -e setup.sh
extract_file filter/src/lib.rs
extract_file src/main.rs
printf '[profile.dev]\ndebug = false\n' >>Cargo.toml
ptx=$(build_ptx)
link_function "$ptx"
[[ $(cargo run) == Drop ]]

echo 'An edit rebuilds the function for both devices, and nothing else does'
cp "$ptx" "$scratch/before.ptx"
sed -i 's/_ => Verdict::Drop/_ => Verdict::Failed/' filter/src/lib.rs
[[ $(cargo run) == Failed ]]
[[ $(<"$ptx") != "$(<"$scratch/before.ptx")" ]]
touch "$scratch/timestamp"
cargo build
[[ ! $ptx -nt $scratch/timestamp ]]

echo 'gpudev compile'
# The same packages as in c-abi.sh, so that Cargo reuses that build.
(cd "$root" && cargo build -p gpudev-cli -p l2fwd_gpu --target-dir "$target_directory")
gpudev=$target_directory/debug/gpudev
cp "$root/kernel/entries/swap.rs" .
"$gpudev" compile swap.rs --output swap.ptx
cmp swap.ptx "$root/src/ring/ptx/swap.ptx"
"$gpudev" compile filter --output filter.ptx
link_function filter.ptx

echo 'The PTX follows a change of features, and its reversal'
echo '#[cfg(feature = "extra")] #[unsafe(no_mangle)] extern "C" fn extra_symbol() {}' >>filter/src/lib.rs
printf '[features]\nextra = []\n' >>filter/Cargo.toml
"$gpudev" compile filter --output before.ptx
echo 'default = ["extra"]' >>filter/Cargo.toml
"$gpudev" compile filter --output filter.ptx
grep -q extra_symbol filter.ptx
sed -i '$d' filter/Cargo.toml
"$gpudev" compile filter --output filter.ptx
cmp before.ptx filter.ptx

echo 'Errors'
echo 'pub fn needs_std() {}' >std.rs
expect_error 'add .#!\[no_std\]' "$gpudev" compile std.rs --output out.ptx
expect_error 'would overwrite the input' "$gpudev" compile swap.rs --output ./swap.rs
expect_error 'defines no library' "$gpudev" compile . --output out.ptx
expect_error 'rustup component add rust-src' \
    env RUST_SRC="$scratch/missing" GPUDEV_PTX_CACHE="$scratch/empty" "$gpudev" compile filter --output out.ptx
cp -r "$scratch/my app" "$scratch/invalid"
(
    cd "$scratch/invalid"
    echo '#![no_std] use gpudev_kernel as _;' >filter/src/lib.rs
    expect_error 'exports no packet function' "$gpudev" compile filter --output out.ptx
    cargo add --package filter etherparse@0.21 --features std
    expect_error 'uses .std. or .alloc.*default-features = false' "$gpudev" compile filter --output out.ptx
    [[ ! -e out.ptx ]]
)

echo "Vendored and offline, on Rust $minimum_version, beside a concurrent build"
use_minimum_rust
# Only the build script is under test here, and the library takes long to compile.
cargo remove gpudev
echo 'fn main() {}' >src/main.rs
mkdir .cargo
CARGO_TERM_QUIET=false cargo vendor >"$scratch/config.toml" 2>"$scratch/stderr"
mv "$scratch/config.toml" .cargo
export CARGO_HOME=$scratch/empty-cargo-home CARGO_NET_OFFLINE=true CARGO_TARGET_DIR=$scratch/target
"$gpudev" compile filter --output concurrent.ptx &
link_function "$(build_ptx)"
wait $!
link_function concurrent.ptx
sed -i '/^\[workspace\]/d; /^members/d' Cargo.toml
expect_error 'add its directory to .members.' cargo build
