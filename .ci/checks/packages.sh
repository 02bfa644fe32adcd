#!/usr/bin/env bash
# From outside the checkout, both ways of using the project through Cargo forward packets.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Cargo would otherwise reuse the cached build of an earlier clone.
export CARGO_TARGET_DIR=$work/target

mkdir "$work/origin"
git ls-files -z | xargs -0 cp --parents -t "$work/origin"
cd "$work/origin"
git init -q
git add -A
git -c user.name=ci -c user.email=ci@localhost commit -qm 'The working tree'
cargo package --quiet --no-verify -p gpudev-kernel -p gpudev
cd "$work"

cargo install --quiet --debug --locked --git "file://$work/origin" --root installed l2fwd_gpu
timeout 120 installed/bin/l2fwd_gpu --device cpu --packets 10000 --json | grep -E '"forwarded": ?10000\b'

for crate in "$CARGO_TARGET_DIR"/package/*.crate; do
    tar -xmf "$crate"
done
cargo new --quiet --vcs none user
cat >>user/Cargo.toml <<EOF
gpudev = { path = "$(echo "$work"/gpudev-[0-9]*)" }
[patch.crates-io]
gpudev-kernel = { path = "$(echo "$work"/gpudev-kernel-*)" }
EOF
cat >user/src/main.rs <<'EOF'
use gpudev::{Builtin, Device, Function, Pool, Ring};

fn main() -> gpudev::Result<()> {
    let device = Device::open("cpu".parse()?)?;
    let (mut producer, mut consumer) = Ring::builder(&Function::builtin(&device, Builtin::Swap)?).build()?;
    let mut burst = Vec::from_iter(Pool::new(&device, Default::default())?.take());
    burst[0].set_len(14)?;
    burst[0].write(0, b"DDDDDDSSSSSSty")?;
    producer.submit(&mut burst)?;
    consumer.wait(std::time::Duration::from_secs(60))?;
    consumer.collect(&mut burst, 1)?;
    assert_eq!(burst[0].data(), Some(&b"SSSSSSDDDDDDty"[..]));
    Ok(())
}
EOF
cargo run --quiet --manifest-path user/Cargo.toml
