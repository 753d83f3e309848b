//! The labels that the page can name, and what each holds at the peak.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use pagewell::snapshot::Snapshot;
use serde::Serialize;

/// Smaller labels share one entry.
const MAX_LABELS: usize = 500;
const MAX_CHARS: usize = 200;

/// What carries one label.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Tally {
    /// Live at the peak.
    pub bytes: u64,
    pub count: u64,
    /// Ever allocated, which ranks the labels that are absent from the peak.
    #[serde(skip)]
    pub turnover: u64,
}

impl Tally {
    pub fn add(&mut self, bytes: u64, count: u64) {
        (self.bytes, self.count) = (self.bytes.saturating_add(bytes), self.count + count);
    }
}

#[derive(Debug, Serialize)]
struct Entry {
    text: String,
    /// False for the entries that stand for no label, or for many.
    named: bool,
    #[serde(flatten)]
    tally: Tally,
}

/// Largest first.
#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct Labels {
    entries: Vec<Entry>,
    /// By label; the empty text is no label.
    #[serde(skip)]
    positions: HashMap<String, usize>,
}

impl Labels {
    pub fn new(tallies: HashMap<&str, Tally>) -> Self {
        let mut tallies: Vec<_> = tallies.into_iter().collect();
        tallies
            .sort_unstable_by_key(|&(text, tally)| (Reverse((tally.bytes, tally.turnover)), text));
        let mut labels = Self { entries: Vec::new(), positions: HashMap::new() };
        let mut rest = Tally::default();
        for (at, (label, tally)) in tallies.into_iter().enumerate() {
            if at >= MAX_LABELS {
                rest.add(tally.bytes, tally.count);
                continue;
            }
            let named = !label.is_empty();
            let text = if named { clip(label) } else { "no label".into() };
            labels.entries.push(Entry { text, named, tally });
            labels.positions.insert(label.into(), at);
        }
        labels.entries.push(Entry { text: "other labels".into(), named: false, tally: rest });
        labels
    }

    pub fn of_snapshot(snapshot: &Snapshot) -> Self {
        let (mut tallies, mut seen) = (HashMap::<&str, Tally>::new(), HashSet::new());
        for block in snapshot.pages.iter().flat_map(|page| &page.blocks) {
            let tally = tallies.entry(block.label.as_deref().unwrap_or("")).or_default();
            // The pieces of a stitched allocation share its id.
            if !block.pending && seen.insert(block.id) {
                tally.add(block.requested, 1);
            }
        }
        Self::new(tallies)
    }

    pub fn position(&self, label: Option<&str>) -> usize {
        self.positions.get(label.unwrap_or("")).copied().unwrap_or(self.entries.len() - 1)
    }
}

/// Keeps the two ends of a long text: a call site has its function in one and its line in the other.
pub fn clip(text: &str) -> String {
    let chars: Vec<char> = text.chars().collect();
    if chars.len() <= MAX_CHARS {
        return text.into();
    }
    chars[..MAX_CHARS / 2]
        .iter()
        .chain(&['…'])
        .chain(&chars[chars.len() - MAX_CHARS / 2..])
        .collect()
}
