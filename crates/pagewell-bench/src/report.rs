//! The tables.

use pagewell::Preset;
use pagewell_trace::Trace;

use crate::harness::Figures;

pub const OFFSET: &str = "offset-allocator";
pub const CUBECL: &str = "cubecl default";
pub const ON_CUDA: &str = "pagewell auto on CUDA";
pub const ASYNC: &str = "cudaMallocAsync";
pub const TORCH: &str = "PyTorch default";
pub const EXPANDABLE: &str = "PyTorch expandable segments";

/// One allocator, on each trace.
pub struct Row {
    pub name: String,
    pub figures: Vec<Figures>,
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

impl Row {
    /// Adds the figures of a trace or, from a later round, keeps the better times.
    pub fn note(rows: &mut Vec<Self>, name: &str, trace: usize, new: Figures) {
        let Some(row) = rows.iter_mut().find(|row| row.name == name) else {
            return rows.push(Self { name: name.into(), figures: vec![new] });
        };
        match row.figures.get_mut(trace) {
            Some(old) => {
                (old.ns_per_event, old.tail_ns) =
                    (old.ns_per_event.min(new.ns_per_event), old.tail_ns.min(new.tail_ns))
            }
            None => row.figures.push(new),
        }
    }

    /// A figure for every trace, if every trace has it.
    fn all<T>(&self, figure: impl Fn(&Figures) -> Option<T>) -> Option<Vec<T>> {
        self.figures.iter().map(figure).collect()
    }

    fn mean(&self, figure: impl Fn(&Figures) -> f64) -> f64 {
        geometric_mean(&self.figures.iter().map(figure).collect::<Vec<_>>())
    }

    pub fn efficiency(&self) -> Option<f64> {
        self.all(|figures| figures.efficiency).map(|values| geometric_mean(&values))
    }

    fn worst_efficiency(&self) -> Option<f64> {
        self.all(|figures| figures.efficiency)?.into_iter().reduce(f64::min)
    }

    /// Whether it is a pool that a program could use in pagewell's place.
    pub fn is_peer(&self) -> bool {
        ["cubecl", "PyTorch", ASYNC].iter().any(|peer| self.name.starts_with(peer))
    }

    pub fn ns_per_event(&self) -> f64 {
        self.mean(|figures| figures.ns_per_event)
    }

    fn cold_ms(&self) -> Option<f64> {
        self.all(|figures| figures.cold_ms).map(|values| values.iter().sum())
    }
}

fn cell(value: Option<f64>, decimals: usize) -> String {
    value.map_or(String::new(), |value| format!("{value:.decimals$}"))
}

pub fn print(traces: &[(String, Trace)], rows: &[Row]) {
    println!(
        "\n| allocator | efficiency | worst trace | repeated | ns an event | 99.9th percentile, ns | driver calls, % | cold ms |\n|---|---|---|---|---|---|---|---|"
    );
    for row in rows {
        let share = |calls: Vec<(u64, u64)>| {
            100.0 * calls.iter().map(|pair| pair.0).sum::<u64>() as f64
                / calls.iter().map(|pair| pair.1).sum::<u64>() as f64
        };
        let cells = [
            cell(row.efficiency(), 3),
            cell(row.worst_efficiency(), 3),
            cell(row.all(|figures| figures.repeated_efficiency).map(|all| geometric_mean(&all)), 3),
            cell(Some(row.ns_per_event()), 1),
            cell(Some(row.mean(|figures| figures.tail_ns.max(1.0))), 0),
            cell(row.all(|figures| figures.calls).map(share), 1),
            cell(row.cold_ms(), 0),
        ];
        println!("| {} | {} |", row.name, cells.join(" | "));
    }

    let find = |name: &str| rows.iter().find(|row| row.name == name);
    let shown: Vec<&Row> = ["pagewell auto", OFFSET, CUBECL, ON_CUDA, ASYNC, TORCH, EXPANDABLE]
        .into_iter()
        .filter_map(find)
        .collect();
    println!(
        "\n| efficiency; ns an event | {} |\n|---|{}",
        shown.iter().map(|row| &*row.name).collect::<Vec<_>>().join(" | "),
        "---|".repeat(shown.len())
    );
    for (at, (name, _)) in traces.iter().enumerate() {
        let pair = |row: &&Row| {
            format!("{}; {:.0}", cell(row.figures[at].efficiency, 3), row.figures[at].ns_per_event)
        };
        println!(
            "| {} | {} |",
            name.escape_debug(),
            shown.iter().map(pair).collect::<Vec<_>>().join(" | ")
        );
    }

    println!();
    let pooling = Preset::ALL
        .iter()
        .filter(|&&preset| preset != Preset::Direct)
        .map(|preset| (format!("pagewell {preset}"), OFFSET));
    let others = [(CUBECL, "pagewell auto"), (ASYNC, ON_CUDA), (TORCH, ON_CUDA)]
        .map(|(slower, faster)| (slower.to_string(), faster));
    for (top, bottom) in
        pooling.chain(others).filter_map(|(top, bottom)| find(&top).zip(find(bottom)))
    {
        println!(
            "time an event, {} over {}: {:.2}",
            top.name,
            bottom.name,
            top.ns_per_event() / bottom.ns_per_event()
        );
    }
    let Some(ours) = headline(rows) else { return };
    for peer in [ASYNC, EXPANDABLE].into_iter().filter_map(find) {
        if let Some((cold, theirs)) = ours.cold_ms().zip(peer.cold_ms()) {
            println!("cold time, {} over {}: {:.2}", ours.name, peer.name, cold / theirs);
        }
    }
    for peer in rows.iter().filter(|row| row.is_peer()) {
        for ((name, _), (ours, theirs)) in traces.iter().zip(ours.figures.iter().zip(&peer.figures))
        {
            let wins = format!("{} wins on {}", peer.name, name.escape_debug());
            if theirs.efficiency > ours.efficiency {
                let [theirs, ours] = [theirs, ours].map(|it| cell(it.efficiency, 3));
                println!("{wins}: an efficiency of {theirs} against {ours}");
            }
            if theirs.ns_per_event < ours.ns_per_event {
                println!(
                    "{wins}: {:.0} ns an event against {:.0}",
                    theirs.ns_per_event, ours.ns_per_event
                );
            }
        }
    }
}

/// pagewell's default, on the GPU if it ran there.
pub fn headline(rows: &[Row]) -> Option<&Row> {
    [ON_CUDA, "pagewell auto"].iter().find_map(|name| rows.iter().find(|row| row.name == *name))
}

/// Every set of traces side by side.
pub fn print_summary(sets: &[(&str, Vec<Row>)]) {
    let titles: Vec<&str> = sets.iter().map(|(title, _)| *title).collect();
    println!("\n## summary\n\n| efficiency (worst); ns an event | {} |", titles.join(" | "));
    println!("|---|{}", "---|".repeat(sets.len()));
    for name in sets[0].1.iter().map(|row| &row.name) {
        let figures = |(_, rows): &(_, Vec<Row>)| {
            let row = rows.iter().find(|row| row.name == *name)?;
            let (mean, worst) = (row.efficiency()?, row.worst_efficiency()?);
            Some(format!("{mean:.3} ({worst:.3}); {:.0}", row.ns_per_event()))
        };
        if let Some(cells) = sets.iter().map(figures).collect::<Option<Vec<_>>>() {
            println!("| {name} | {} |", cells.join(" | "));
        }
    }
}
