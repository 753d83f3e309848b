//! What the result of a search gains and costs, for people.

use pagewell::{ByteSize, Preset};
use pagewell_trace::{Outcome, Trace};

use super::score::Score;
use crate::terminal::columns;
use crate::terminal::{percent, plain};

pub fn render(
    traces: &[(String, Trace)],
    (preset, before): &(Preset, Score),
    after: &Score,
    tried: usize,
) -> String {
    let headings = ["trace", "", "reserved", "efficiency", "driver calls", "waits", "failed"];
    let mut rows = vec![headings.map(String::from).to_vec()];
    let row = |trace: &str, name: &str, outcome: &Outcome| {
        let Outcome { storage_calls, allocs, .. } = *outcome;
        vec![
            plain(trace),
            name.into(),
            ByteSize(outcome.peak_reserved_bytes).to_string(),
            format!("{:.3}", outcome.efficiency),
            format!("{storage_calls} ({})", percent(storage_calls, allocs)),
            outcome.host_waits.to_string(),
            outcome.failed_allocs.to_string(),
        ]
    };
    for ((name, _), (old, new)) in traces.iter().zip(before.outcomes.iter().zip(&after.outcomes)) {
        rows.extend([row(name, preset.name(), old), row("", "tuned", new)]);
    }
    let saved = 100.0 * (1.0 - (after.memory() - before.memory()).exp());
    let memory = match saved {
        0.0 => "the same memory".into(),
        ..0.0 => format!("{:.2}% more memory", -saved),
        _ => format!("{saved:.2}% less memory"),
    };
    let calls = match after.calls().abs_diff(before.calls()) {
        0 => "as many".into(),
        more if after.calls() > before.calls() => format!("{more} more"),
        fewer => format!("{fewer} fewer"),
    };
    // A run that refused requests held less and made fewer calls for that reason alone.
    let verdict = match (before.failed(), after.failed()) {
        (0, 0) => {
            format!("Against `{preset}`, the best preset: {memory}, and {calls} driver calls.")
        }
        (_, 0) => format!("The result serves every request, which `{preset}` does not."),
        _ => "None serves every request, so their memory cannot be compared.".into(),
    };
    let mut text = format!("{}\nTried {tried} configurations. {verdict}\n", columns(&rows, 2));
    if let Some(error) = after.outcomes.iter().find_map(|outcome| outcome.first_failure.as_ref()) {
        text += &format!("Failed requests: {}; the first: {error}\n", after.failed());
    }
    text
}
