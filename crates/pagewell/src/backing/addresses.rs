//! The unused addresses of part of a range, handed out lowest first.

use alloc::collections::BTreeMap;

/// The end of each unused stretch, by its start. No two touch.
#[derive(Debug, Default)]
pub(super) struct Addresses(BTreeMap<u64, u64>);

impl Addresses {
    pub(super) fn new(start: u64, end: u64) -> Self {
        Self(BTreeMap::from([(start, end)]))
    }

    /// The start and end of the lowest stretch of at least `size` bytes.
    pub(super) fn first_fit(&self, size: u64) -> Option<(u64, u64)> {
        self.0.iter().map(|(start, end)| (*start, *end)).find(|(start, end)| end - start >= size)
    }

    pub(super) fn take(&mut self, size: u64) -> Option<u64> {
        let (start, end) = self.first_fit(size)?;
        self.0.remove(&start);
        if start + size < end {
            self.0.insert(start + size, end);
        }
        Some(start)
    }

    pub(super) fn give_back(&mut self, start: u64, size: u64) {
        let end = self.0.remove(&(start + size)).unwrap_or(start + size);
        let lower = self.0.range(..start).next_back().filter(|(_, lower_end)| **lower_end == start);
        self.0.insert(lower.map_or(start, |(lower, _)| *lower), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_go_lowest_first_and_merge_when_they_come_back() {
        let mut addresses = Addresses::new(10, 40);
        assert_eq!([10; 4].map(|size| addresses.take(size)), [Some(10), Some(20), Some(30), None]);
        [10, 30, 20].into_iter().for_each(|start| addresses.give_back(start, 10));
        assert_eq!(addresses.take(30), Some(10));
    }
}
