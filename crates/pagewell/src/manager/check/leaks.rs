//! Lists allocations by the place where they were made: what is left at the end, and what is live when
//! memory runs out.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::{Checking, Entry, Site};
use crate::check::{Fault, Finding};
use crate::counters::LabelUsage;
use crate::error::Error;
use crate::request::Request;
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// How many places the report on running out lists.
const TOP_PLACES: usize = 5;

/// An allocation's length and label, and where it was made if that is still known.
type Listed = (u64, Option<String>, Option<Arc<Site>>);

fn listed<S: ComputeStorage>(entry: &Entry<S>) -> Listed {
    (entry.len, entry.label.clone(), Some(entry.made.clone()))
}

/// One finding for each place and label, with the most bytes first.
fn by_place(fault: Fault, allocations: Vec<Listed>) -> Vec<Finding> {
    let mut sums: BTreeMap<(String, Option<String>), (u64, u64)> = BTreeMap::new();
    for (len, label, site) in allocations {
        let place = site.map_or_else(|| "a place that was not kept".into(), |site| site.text());
        let (count, bytes) = sums.entry((place, label)).or_default();
        *count += 1;
        *bytes += len;
    }
    let finding = |((made_at, label), (number_allocs, size))| Finding {
        fault,
        offset: None,
        size,
        number_allocs,
        label,
        made_at,
        freed_at: None,
    };
    let mut findings: Vec<_> = sums.into_iter().map(finding).collect();
    findings.sort_by_key(|finding| Reverse(finding.size));
    findings
}

impl<S: ComputeStorage> Checking<'_, S> {
    fn live(&self) -> Vec<Finding> {
        let watch = self.checker.watch.lock();
        let live =
            watch.entries.values().filter(|entry| entry.freed.is_none()).map(listed).collect();
        drop(watch);
        by_place(Fault::Leak, live)
    }

    /// A manager that is dropped before its handles gets to both of its ends.
    fn list_leaks_once(&self) {
        if !core::mem::replace(&mut self.checker.watch.lock().has_listed_leaks, true) {
            self.list_leaks();
        }
    }

    pub(in crate::manager) fn list_leaks(&self) {
        self.shared.lock().service_within_caps();
        let lanes = self.shared.lanes.iter();
        let held: Vec<_> = lanes.flat_map(|lane| lane.lock_untracked().held_by_scopes()).collect();
        let watch = self.checker.watch.lock();
        let describe = |(id, len)| watch.entries.get(&id).map_or((len, None, None), listed);
        let held = held.into_iter().map(describe).collect();
        drop(watch);
        self.report([self.live(), by_place(Fault::HeldByScope, held)].concat());
    }

    /// Called when the manager is dropped, after its last trim.
    pub(in crate::manager) fn finish(&self) {
        let _ = self.examine_all();
        self.list_leaks_once();
    }

    /// The leaks come first here, because the wait for the device may never end.
    pub(in crate::manager) fn finish_at_exit(&self) {
        self.list_leaks_once();
        let _ = self.wait_and_examine();
    }

    /// Makes an error speak of the request without its margins, and adds the places with the most live
    /// bytes to a report on running out.
    pub(in crate::manager) fn explain(&self, request: &Request<'_>, error: Error) -> Error {
        let Error::OutOfMemory(mut report) = error else { return error };
        report.requested = request.size;
        let usage = |finding: Finding| LabelUsage {
            label: Some(finding.made_at),
            number_allocs: finding.number_allocs,
            bytes_in_use: finding.size,
        };
        report.places = self.live().into_iter().take(TOP_PLACES).map(usage).collect();
        Error::OutOfMemory(report)
    }
}
