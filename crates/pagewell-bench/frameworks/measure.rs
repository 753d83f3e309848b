//! Runs one program of a framework, and prints its figures for `side_by_side.py`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const TIMED_PASSES: usize = 5;

/// The length of each step of a pass, from an eighth of `longest` to all of it. They are the same in
/// every run.
pub fn varying_lengths(steps: usize, longest: usize) -> Vec<usize> {
    let mix = |step: u64| (step + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33;
    (0..steps as u64).map(|step| longest / 8 + mix(step) as usize % (longest * 7 / 8 + 1)).collect()
}

/// Tokens that a model can learn: each follows from the one before.
pub fn tokens(count: usize, vocabulary: usize, start: usize) -> Vec<u32> {
    (start..start + count).map(|at| (at * 7 % vocabulary) as u32).collect()
}

/// Runs `pass` beside a thread that notes the most that is `held`.
fn sampled<T>(held: &(impl Fn() -> u64 + Sync), pass: impl FnOnce() -> T) -> (T, u64) {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = 0;
            while !done.load(Ordering::Relaxed) {
                peak = held().max(peak);
                std::thread::sleep(Duration::from_micros(200));
            }
            peak.max(held())
        });
        // A pass that panics must end the sampler too.
        let value = std::panic::catch_unwind(std::panic::AssertUnwindSafe(pass));
        done.store(true, Ordering::Relaxed);
        let peak = sampler.join().expect("the sampler only reads");
        (value.unwrap_or_else(|panic| std::panic::resume_unwind(panic)), peak)
    })
}

/// `pass` returns its results once the device has finished. Memory is sampled in the first two passes
/// and the last, and time is taken in those between, which the sampler would disturb. A run that
/// records a trace, or that tries a room, has only one pass, and reports its time.
pub fn measure(held: impl Fn() -> u64 + Sync, mut pass: impl FnMut() -> Vec<f32>) {
    let start = Instant::now();
    let (results, cold) = sampled(&held, &mut pass);
    if ["PAGEWELL_RECORD", "ROOM_MIB"].iter().any(|name| std::env::var_os(name).is_some()) {
        return report(&results, cold, &[start.elapsed().as_secs_f64()]);
    }
    let (_, second) = sampled(&held, &mut pass);
    let time = |_| {
        let start = Instant::now();
        pass();
        start.elapsed().as_secs_f64()
    };
    let seconds: Vec<f64> = (0..TIMED_PASSES).map(time).collect();
    let peak = sampled(&held, &mut pass).1.max(cold).max(second);
    report(&results, peak, &seconds);
}

fn report(results: &[f32], peak: u64, seconds: &[f64]) {
    println!(r#"{{"results": {results:?}, "peak_bytes": {peak}, "seconds": {seconds:?}}}"#);
}
