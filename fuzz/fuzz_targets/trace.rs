//! The trace readers. What they accept must replay.

#![no_main]

use pagewell::Preset;
use pagewell_trace::{Replay, SimDevice, Trace};

/// Longer traces, which a few compressed bytes can hold, are only read.
const MOST_REPLAYED: usize = 500;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Trace::read(bytes) {
        Ok(trace) if trace.events().len() <= MOST_REPLAYED => {
            let outcome =
                Replay::new(&trace).timed_passes(0).run(&mut SimDevice::new(), Preset::Sliced);
            let outcome = outcome.unwrap();
            assert!(outcome.peak_live_bytes <= outcome.peak_reserved_bytes);
        }
        Ok(_) => {}
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
