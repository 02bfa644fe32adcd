//! Size classes from 256 bytes to 1 MiB, two for each power of two.

/// The size of the smallest block, and the minimum alignment of every block.
pub(super) const MIN_BLOCK_SIZE: usize = 256;
const MAX_CLASS_SIZE: usize = 1 << 20;
pub(super) const CLASS_COUNT: usize = 24;

/// A block larger than every size class is a multiple of this, and occupies a whole arena.
pub(super) const ARENA_GRANULARITY: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SizeClass(pub usize);

impl SizeClass {
    /// The smallest class that holds `size` bytes, which must not be 0. Any power of two that
    /// divides `size` also divides the class's block size, so a request that is rounded up to its
    /// alignment gets an aligned block.
    #[inline]
    pub fn for_size(size: usize) -> Option<Self> {
        let last_unit = (size - 1) / MIN_BLOCK_SIZE;
        (size <= MAX_CLASS_SIZE).then(|| match last_unit {
            0..4 => Self(last_unit),
            _ => {
                let exponent = last_unit.ilog2() as usize;
                Self(2 * exponent + (last_unit >> (exponent - 1) & 1))
            }
        })
    }

    pub fn block_size(self) -> usize {
        match self.0 {
            0 => MIN_BLOCK_SIZE,
            index => (MIN_BLOCK_SIZE * (3 + (index & 1))) << (index / 2) >> 1,
        }
    }

    /// The number of blocks in one transfer between a thread cache and the heap.
    pub fn batch_size(self) -> usize {
        ((256 << 10) / self.block_size()).clamp(1, 32)
    }

    pub fn arena_size(self) -> usize {
        (4 * self.block_size()).next_multiple_of(ARENA_GRANULARITY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_maps_to_smallest_class_with_same_alignment() {
        for size in (MIN_BLOCK_SIZE..=MAX_CLASS_SIZE).step_by(MIN_BLOCK_SIZE) {
            let class = SizeClass::for_size(size).unwrap();
            assert!(
                class.block_size() >= size && class.0 < CLASS_COUNT,
                "{size}"
            );
            assert!(
                class.0 == 0 || SizeClass(class.0 - 1).block_size() < size,
                "{size}"
            );
            assert!(
                class.block_size().trailing_zeros() >= size.trailing_zeros(),
                "{size}"
            );
        }
        assert_eq!(SizeClass::for_size(MAX_CLASS_SIZE + 1), None);
    }
}
