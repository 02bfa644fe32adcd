//! A property test that compares the allocator and the registry with a map of ranges.

use std::collections::BTreeMap;

use gpudev::memory::lookup;
use gpudev::{Buffer, Error, Kind};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use crate::common::*;

const HOST_MEMORY_SIZE: usize = 20_000;

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        kind: Kind,
        size: usize,
        align_bits: u32,
    },
    Register {
        offset: usize,
        size: usize,
    },
    Release(Index),
    Trim,
}

fn generate_step() -> impl Strategy<Value = Step> {
    let kind = prop_oneof![8 => Just(Kind::Pooled), 4 => Just(Kind::Host), 1 => Just(Kind::Dedicated), 1 => Just(Kind::Plain)];
    let size = (0..22_u32).prop_flat_map(|bits| 1..=1_usize << bits);
    prop_oneof![
        20 => (kind, size, 0..18_u32).prop_map(|(kind, size, align_bits)| Step::Allocate { kind, size, align_bits }),
        20 => (0..HOST_MEMORY_SIZE - 60, 1..60_usize).prop_map(|(offset, size)| Step::Register { offset, size }),
        12 => any::<Index>().prop_map(Step::Release),
        1 => Just(Step::Trim),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 6, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn allocator_and_registry_match_the_model(steps in prop::collection::vec(generate_step(), 1..900)) {
        let device = open_test_device();
        let mut memory = vec![0_u8; HOST_MEMORY_SIZE];
        let mut model: BTreeMap<u64, Buffer> = BTreeMap::new();
        let has_overlap = |model: &BTreeMap<u64, Buffer>, start: u64, size: usize| {
            model.range(..start + size as u64).next_back().is_some_and(|(other, buffer)| other + buffer.size() as u64 > start)
        };
        for step in steps {
            match step {
                Step::Allocate { kind, size, align_bits } => {
                    let buffer = device.allocate(kind, size, 1 << align_bits).unwrap();
                    prop_assert!(buffer.address().is_multiple_of(1 << align_bits) && !has_overlap(&model, buffer.address(), size));
                    model.insert(buffer.address(), buffer);
                }
                Step::Register { offset, size } => {
                    let start = memory.as_mut_ptr().wrapping_add(offset);
                    // SAFETY: `model` holds the registration, and is dropped before `memory`.
                    match unsafe { device.register_raw(start, size) } {
                        Ok(buffer) => prop_assert!(!has_overlap(&model, start as u64, size) && model.insert(start as u64, buffer).is_none()),
                        Err(error) => prop_assert!(matches!(error, Error::Overlap { .. }) && has_overlap(&model, start as u64, size), "{error}"),
                    }
                }
                Step::Release(index) if !model.is_empty() => {
                    let start = *model.keys().nth(index.index(model.len())).unwrap();
                    model.remove(&start);
                    prop_assert!(lookup(start).is_none_or(|region| region.owner != device.id()));
                }
                Step::Release(_) => {}
                Step::Trim => device.trim().unwrap(),
            }
        }
        let regions: Vec<_> = device.regions().iter().map(|region| (region.start, region.size, region.kind)).collect();
        prop_assert_eq!(regions, model.iter().map(|(&start, buffer)| (start, buffer.size(), buffer.kind())).collect::<Vec<_>>());
        for (&start, buffer) in &model {
            let end = start + buffer.size() as u64;
            prop_assert_eq!(lookup(end - 1).map(|region| region.start), Some(start));
            prop_assert!(lookup(end).is_none_or(|region| region.start == end));
        }
        drop(model);
        device.trim().unwrap();
        prop_assert_eq!(device.memory_stats().unwrap(), Default::default());
    }
}
