//! What the fuzz targets share.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use pagewell_testkit::{Reach, Sequence};

const REPORT_EVERY: Duration = Duration::from_secs(2);

/// Runs a sequence against the shadow model. Now and then it prints what all runs so far have
/// reached, since a fuzzer that reaches nothing proves nothing.
pub fn run(sequence: &Sequence) {
    static TOTAL: Mutex<Option<(Reach, Instant)>> = Mutex::new(None);
    let reach = sequence.run().unwrap();
    let mut total = TOTAL.lock().unwrap();
    let (total, reported) = total.get_or_insert_with(|| (Reach::default(), Instant::now()));
    *total += reach;
    if reported.elapsed() >= REPORT_EVERY {
        eprintln!("reached: {total}");
        *reported = Instant::now();
    }
}
