//! Answers what fits: whether a trace fits on the device, the least limit that it runs under, and
//! whether pagewell serves a request on which the traced program ran out of memory.

use std::io::{self, Write};

use pagewell::storage::Limits;
use pagewell::{ByteSize, Error, MemoryConfiguration};
use pagewell_trace::{Replay, SimDevice, Trace};

use crate::terminal::{percent, plain};

/// If the trace's live peak exceeds the device's capacity, prints a warning on standard error and
/// returns its text.
pub fn warn_if_too_large(name: &str, trace: &Trace, limits: &Limits) -> io::Result<Option<String>> {
    let peak = trace.peak_live_bytes();
    let Some(capacity) = limits.capacity.filter(|&capacity| capacity < peak) else {
        return Ok(None);
    };
    // Suggest a scale that fills at most half the device, which leaves room for any strategy's
    // waste.
    let divisor = (2 * u128::from(peak)).div_ceil(capacity.max(1).into()).next_power_of_two();
    let warning = format!(
        "the device is too small: it has {}, and the trace's own live peak is {}; try --scale 1/{divisor}",
        ByteSize(capacity),
        ByteSize(peak)
    );
    writeln!(io::stderr(), "warning: {}: {warning}", plain(name))?;
    Ok(Some(warning))
}

/// Whether `config` serves the trace's recorded failure. The device is simulated, since the traced
/// program's may have been larger.
pub fn serves_failure(
    trace: &Trace,
    mut limits: Limits,
    config: MemoryConfiguration,
) -> Result<Option<bool>, Error> {
    let room = trace.recorded_failure().map_or(0, |failure| failure.room);
    limits.capacity = limits.capacity.map(|capacity| capacity.max(room));
    Replay::new(trace).serves_failure(&mut SimDevice::with_limits(limits), config)
}

/// The least limit under which `config` serves the whole trace. The device is simulated, and is made large
/// enough, so that a trace can be sized for a device that is not here.
pub fn least_limit(
    trace: &Trace,
    mut limits: Limits,
    config: MemoryConfiguration,
) -> Result<Option<u64>, Error> {
    let ample = trace.peak_live_bytes().saturating_mul(4);
    limits.capacity = limits.capacity.map(|capacity| capacity.max(ample));
    Replay::new(trace).least_limit(&mut SimDevice::with_limits(limits), config)
}

/// The end of a sentence that begins with a strategy's name.
pub fn describe_least_limit(limit: Option<u64>, live_peak: u64) -> String {
    let Some(limit) = limit else { return "has a request that fails under any limit.".into() };
    format!(
        "runs under a limit of {} MiB, which is {} above the live peak.",
        limit.div_ceil(1 << 20),
        percent(limit.saturating_sub(live_peak), live_peak)
    )
}

/// A sentence on the trace's recorded failure, from each strategy's name and answer.
pub fn describe_failure<'a>(
    trace: &Trace,
    answers: impl Iterator<Item = (&'a str, Option<bool>)> + Clone,
) -> Option<String> {
    let failure = trace.recorded_failure()?;
    let clause = |(served, verdict): (bool, &str)| {
        let chosen = answers.clone().filter(|(_, answer)| *answer == Some(served));
        let names: Vec<&str> = chosen.map(|(name, _)| name).collect();
        (!names.is_empty()).then(|| format!("{verdict} under {}", names.join(", ")))
    };
    let verdicts = [(true, "would have fitted"), (false, "would not have fitted")];
    Some(format!(
        "PyTorch ran out of memory on a request for {}, with {} to use. Within that, it {}.",
        ByteSize(failure.bytes),
        ByteSize(failure.room),
        verdicts.into_iter().filter_map(clause).collect::<Vec<_>>().join("; it ")
    ))
}
