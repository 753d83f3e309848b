//! The results of `pagewell replay`: its rows, and their table for people.

use pagewell::ByteSize;
use pagewell_trace::Outcome;
use serde::Serialize;

use crate::terminal::{columns, percent, plain};

/// One trace under one strategy: a line of `--json`.
#[derive(Debug, Serialize)]
pub struct Row<'a> {
    pub trace: &'a str,
    pub preset: &'a str,
    pub backend: &'a str,
    #[serde(flatten)]
    pub outcome: Outcome,
    pub recorded_peak_reserved_bytes: Option<u64>,
    pub recorded_driver_calls: Option<u64>,
    pub trace_peak_live_bytes: u64,
    pub serves_recorded_failure: Option<bool>,
    pub least_limit_bytes: Option<u64>,
}

fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

/// The live peak divided by the peak that the device really held, if the device reports that.
fn true_efficiency(outcome: &Outcome) -> Option<f64> {
    Some(outcome.peak_live_bytes as f64 / outcome.peak_held_bytes?.max(1) as f64)
}

/// The live peak of the requests that were served, and also the trace's own if requests failed.
fn live_peak(row: &Row<'_>) -> String {
    let [served, asked] = [row.outcome.peak_live_bytes, row.trace_peak_live_bytes].map(ByteSize);
    if served == asked { served.to_string() } else { format!("{served} of {asked}") }
}

/// Compares one of a trace's rows with what the traced program held, if its file says. That is the
/// first row with no failure and no spill, which among all presets is `auto`: the one that a user would run.
fn saving(rows: &[Row<'_>]) -> Option<String> {
    let fits = |outcome: &Outcome| outcome.failed_allocs == 0 && outcome.peak_spilled_bytes == 0;
    let chosen = rows.iter().find(|row| fits(&row.outcome))?;
    let (theirs, ours) = (chosen.recorded_peak_reserved_bytes?, chosen.outcome.peak_reserved_bytes);
    Some(format!(
        "{}: PyTorch reserved {} at its peak; {} needs {} ({}) {}. Driver calls: {}, and at least {} for PyTorch.\n",
        plain(chosen.trace),
        ByteSize(theirs),
        chosen.preset,
        ByteSize(theirs.abs_diff(ours)),
        percent(theirs.abs_diff(ours), theirs),
        if ours > theirs { "more" } else { "less" },
        chosen.outcome.storage_calls,
        chosen.recorded_driver_calls?,
    ))
}

/// `rows` has `strategies` rows for each trace.
pub fn render(rows: &[Row<'_>], strategies: usize, verified: bool) -> String {
    let headings = |names: &[&str]| names.iter().map(|name| name.to_string()).collect::<Vec<_>>();
    let mut each = vec![headings(&[
        "trace",
        "preset",
        "live peak",
        "reserved",
        "efficiency",
        "calls",
        "host waits",
        "device waits",
        "ns/event",
        "failed",
    ])];
    for (at, row) in rows.iter().enumerate() {
        let Row { trace, preset, outcome, .. } = row;
        each.push(vec![
            if at % strategies == 0 { plain(trace) } else { String::new() },
            preset.to_string(),
            live_peak(row),
            ByteSize(outcome.peak_reserved_bytes).to_string(),
            format!("{:.3}", outcome.efficiency),
            percent(outcome.storage_calls, outcome.allocs),
            outcome.host_waits.to_string(),
            outcome.device_waits.to_string(),
            format!("{:.1}", outcome.ns_per_event),
            (outcome.failed_allocs + outcome.failed_checks).to_string(),
        ]);
    }
    let held = rows.iter().all(|row| row.outcome.peak_held_bytes.is_some());
    if held {
        let cells = rows.iter().map(|Row { outcome, .. }| {
            let bytes = ByteSize(outcome.peak_held_bytes.unwrap_or_default());
            [bytes.to_string(), format!("{:.3}", true_efficiency(outcome).unwrap_or_default())]
        });
        for (line, cells) in
            each.iter_mut().zip([["held".into(), "true".into()]].into_iter().chain(cells))
        {
            line.splice(5..5, cells);
        }
    }
    let mut text = columns(&each, 2);

    if rows.len() > strategies {
        let mut summary =
            vec![headings(&["all traces", "efficiency", "worst", "calls", "ns/event"])];
        for (at, first) in rows[..strategies].iter().enumerate() {
            let outcomes = || rows[at..].iter().step_by(strategies).map(|row| &row.outcome);
            summary.push(vec![
                first.preset.to_string(),
                format!("{:.3}", geometric_mean(outcomes().map(|outcome| outcome.efficiency))),
                format!(
                    "{:.3}",
                    outcomes().map(|outcome| outcome.efficiency).fold(f64::INFINITY, f64::min)
                ),
                percent(
                    outcomes().map(|outcome| outcome.storage_calls).sum(),
                    outcomes().map(|outcome| outcome.allocs).sum(),
                ),
                format!("{:.1}", geometric_mean(outcomes().map(|outcome| outcome.ns_per_event))),
            ]);
            if held {
                let each: Vec<f64> = outcomes().filter_map(true_efficiency).collect();
                summary[at + 1].insert(3, format!("{:.3}", geometric_mean(each.into_iter())));
            }
        }
        if held {
            summary[0].insert(3, "true".into());
        }
        text = format!("{text}\n{}", columns(&summary, 1));
    }
    text += "\nefficiency: live peak / reserved peak.  calls: storage calls / allocations.\n";
    if held {
        text += "held: the peak that wgpu took from the driver.  true: live peak / held.\n";
    }
    for Row { trace, preset, outcome, .. } in
        rows.iter().filter(|it| it.outcome.peak_spilled_bytes > 0)
    {
        let bytes = ByteSize(outcome.peak_spilled_bytes);
        text += &format!("{}: {preset} spills {bytes} to host memory at its peak.\n", plain(trace));
    }
    for rows in rows.chunks(strategies) {
        text += &saving(rows).unwrap_or_default();
    }
    if verified && rows.iter().all(|row| row.outcome.failed_checks == 0) {
        text += "Every allocation kept its bytes.\n";
    }
    text
}
