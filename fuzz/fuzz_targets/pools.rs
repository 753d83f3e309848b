//! Reserves and frees on each pool by itself: one stream, and no faults.

#![no_main]

use pagewell::{MemoryConfiguration, PoolConfiguration as Pool};
use pagewell_testkit::Sequence;

const POOLS: [fn() -> Pool; 5] =
    [Pool::virtual_range, Pool::sliced, Pool::exclusive, Pool::size_class, Pool::direct];
/// The byte of a sequence that turns features on, and its bits that choose only sizes and checks.
const FEATURES: usize = 1;
const PLAIN: u8 = 0xc0;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [pool, sequence @ ..] = bytes else { return };
    let mut sequence = sequence.to_vec();
    if let Some(features) = sequence.get_mut(FEATURES) {
        *features &= PLAIN;
    }
    let config = MemoryConfiguration::new().pool(POOLS[usize::from(*pool) % POOLS.len()]());
    pagewell_fuzz::run(&Sequence::from_bytes_with(&sequence, &config).unwrap());
});
