//! The labels that the page can name, and what each holds at the peak.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use pagewell::ByteSize;
use pagewell::snapshot::Snapshot;
use serde::Serialize;

/// The most groups that are listed separately. The smaller groups are merged into two final
/// entries, one for labelled allocations and one for unlabelled.
const MAX_LABELS: usize = 500;
const MAX_CHARS: usize = 200;

/// A group of allocations: those with one label, or the unlabelled ones of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group<'a> {
    Label(&'a str),
    Size(u64),
}

impl<'a> Group<'a> {
    pub fn of(label: &'a Option<String>, bytes: u64) -> Self {
        label.as_deref().map_or(Self::Size(bytes), Self::Label)
    }
}

/// What is in one group.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Tally {
    /// Live at the peak.
    pub bytes: u64,
    pub count: u64,
    /// The bytes ever allocated, which rank the groups that have nothing live at the peak.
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
#[derive(Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Labels {
    entries: Vec<Entry>,
    #[serde(skip)]
    by_label: HashMap<String, usize>,
    #[serde(skip)]
    by_size: HashMap<u64, usize>,
}

impl Labels {
    pub fn new(tallies: HashMap<Group<'_>, Tally>) -> Self {
        let mut tallies: Vec<_> = tallies.into_iter().collect();
        tallies.sort_unstable_by_key(|&(group, tally)| {
            (Reverse((tally.bytes, tally.turnover)), group)
        });
        let rest = tallies.split_off(tallies.len().min(MAX_LABELS));
        let mut labels = Self::default();
        for (at, (group, tally)) in tallies.into_iter().enumerate() {
            labels.entries.push(match group {
                Group::Label(label) => {
                    labels.by_label.insert(label.into(), at);
                    Entry { text: clip(label), named: true, tally }
                }
                Group::Size(size) => {
                    labels.by_size.insert(size, at);
                    Entry {
                        text: format!("no label, {} each", ByteSize(size)),
                        named: false,
                        tally,
                    }
                }
            });
        }
        for text in ["other labels", "no label, other sizes"] {
            labels.entries.push(Entry { text: text.into(), named: false, tally: Tally::default() });
        }
        for (group, tally) in rest {
            let at = labels.position(group);
            labels.entries[at].tally.add(tally.bytes, tally.count);
        }
        labels
    }

    pub fn of_snapshot(snapshot: &Snapshot) -> Self {
        let (mut tallies, mut seen) = (HashMap::<_, Tally>::new(), HashSet::new());
        for block in snapshot.pages.iter().flat_map(|page| &page.blocks) {
            let tally = tallies.entry(Group::of(&block.label, block.requested)).or_default();
            // The pieces of a stitched allocation share its id.
            if !block.pending && seen.insert(block.id) {
                tally.add(block.requested, 1);
            }
        }
        Self::new(tallies)
    }

    pub fn position(&self, group: Group<'_>) -> usize {
        match group {
            Group::Label(label) => {
                self.by_label.get(label).copied().unwrap_or(self.entries.len() - 2)
            }
            Group::Size(size) => self.by_size.get(&size).copied().unwrap_or(self.entries.len() - 1),
        }
    }
}

/// Shortens a long text by cutting out its middle, because a call site has its function at one end
/// and its line number at the other.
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
