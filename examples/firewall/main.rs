//! A firewall with a counter for each rule, whose table is replaced while packets flow. It verifies
//! every verdict and every counter against a reference implementation on the CPU.
//!
//! Usage: `cargo run --release --example firewall -- cpu|N`
#![allow(unsafe_code)]

mod filter;
mod traffic;

use std::sync::Arc;
use std::time::Duration;
use std::{array, env, slice, thread};

use filter::{RULE_COUNT, Table};
use gpudev::{Buffer, Device, Function, Pool, PoolConfig, Result, Ring};
use traffic::{classify_frame, generate_rules, generate_udp_frame};

const TABLE_COUNT: usize = 20;

/// The match count of each rule, then the count of unmatched packets.
type Hits = [u64; RULE_COUNT + 1];

fn main() -> Result<()> {
    run_firewall(&env::args().nth(1).unwrap_or("0".into()))
}

fn run_firewall(selector: &str) -> Result<()> {
    let device = Device::open(selector.parse()?)?;
    // SAFETY: the function accesses only its packet and the published `Table`.
    let function = unsafe { Function::new(&device, filter::filter, include_str!("filter.ptx")) }?;
    function.publish(Some(upload_table(&device, 0)?))?;
    let (mut producer, mut consumer) = Ring::builder(&function).header_bytes(Some(48)).build()?;
    let pool = Pool::new(&device, PoolConfig::default())?;
    let control = thread::spawn(move || replace_tables(&function));

    let tables: [_; TABLE_COUNT] = array::from_fn(generate_rules);
    let mut expected = [Hits::default(); TABLE_COUNT];
    let (mut received, mut completed) = (Vec::new(), Vec::new());
    while !control.is_finished() || !consumer.is_empty() {
        if received.is_empty() && !control.is_finished() {
            pool.take_burst(&mut received, 32);
            for packet in &mut received {
                let frame = generate_udp_frame();
                packet.set_len(frame.len())?;
                packet.write(0, &frame)?;
            }
        }
        producer.submit(&mut received)?;
        consumer.collect(&mut completed, 256)?;
        for packet in completed.drain(..) {
            let (generation, frame) = (packet.word() as usize, packet.data().unwrap_or_default());
            let (rule, verdict) = classify_frame(&tables[generation], frame);
            assert_eq!(packet.verdict(), verdict);
            expected[generation][rule] += 1;
        }
    }
    let retired = control.join().expect("the control thread panicked")?;
    assert_eq!(retired, expected[..TABLE_COUNT - 1]);
    let stats = consumer.monitor().stats();
    println!(
        "{TABLE_COUNT} tables, {} forwarded, {} dropped: all verified",
        stats.forwarded, stats.dropped
    );
    Ok(())
}

/// Returns the final counters of each table that it replaced.
fn replace_tables(function: &Function) -> Result<Vec<Hits>> {
    let replace = |generation| {
        thread::sleep(Duration::from_millis(20));
        let old = function.publish(Some(upload_table(function.device(), generation)?))?;
        let mut hits = [[0; 8]; RULE_COUNT + 1];
        function.device().read(
            &*old.expect("a table was published"),
            hits.as_flattened_mut(),
        )?;
        Ok(hits.map(u64::from_ne_bytes))
    };
    (1..TABLE_COUNT).map(replace).collect()
}

fn upload_table(device: &Device, generation: usize) -> Result<Arc<Buffer>> {
    let table = Table {
        rules: generate_rules(generation),
        generation: generation as u64,
        ..Table::default()
    };
    let buffer = device.alloc(size_of::<Table>())?;
    // SAFETY: `Table` has no padding, and `buffer.size()` is its size.
    device.write(&buffer, unsafe {
        slice::from_raw_parts((&raw const table).cast(), buffer.size())
    })?;
    Ok(Arc::new(buffer))
}

#[test]
fn verdicts_and_counters_match_the_reference() -> Result<()> {
    run_firewall(env::var("GPUDEV_TEST_DEVICE").as_deref().unwrap_or("cpu"))
}
