//! offset-allocator: a bare range index over one arena, with no handles, locks or streams. It is a
//! yardstick for speed. Its footprint is the highest address that it hands out.

use offset_allocator::{Allocation, Allocator};

use crate::harness::Subject;

/// It counts in 32 bits, so its unit is the alignment.
const UNIT: u64 = 256;

pub struct Offset {
    allocator: Allocator<u32>,
    highest: u64,
}

impl Offset {
    pub fn new(most_live: usize) -> Self {
        Self {
            allocator: Allocator::with_max_allocs(1 << 31, 2 * most_live as u32 + 16),
            highest: 0,
        }
    }
}

impl Subject for Offset {
    type Allocation = Allocation<u32>;

    #[inline]
    fn alloc(&mut self, bytes: u64, _: u16) -> Allocation<u32> {
        self.allocator.allocate(bytes.div_ceil(UNIT).max(1) as u32).expect("the arena has room")
    }

    #[inline]
    fn free(&mut self, allocation: Allocation<u32>) {
        self.allocator.free(allocation);
    }

    fn observe(&mut self, allocation: &Allocation<u32>, _: bool) {
        self.highest = self
            .highest
            .max(UNIT * u64::from(allocation.offset + self.allocator.allocation_size(*allocation)));
    }

    fn accounts(&mut self) -> (Option<u64>, Option<u64>) {
        (Some(self.highest), None)
    }
}
