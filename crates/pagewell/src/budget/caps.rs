//! The caps on cached bytes: `max_cached` and `max_parked`.
//!
//! A free must not take the central lock just to check the caps. So the room under each cap is
//! split into allowances, and a lane calls the manager only when it passes its own allowance.

use alloc::vec::Vec;

/// The allowance where there is no cap.
pub(crate) const UNCAPPED: u64 = u64::MAX;

/// A bound on the cached bytes of some accounts together.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cap {
    pub(crate) bytes: Option<u64>,
    pub(crate) accounts: Vec<usize>,
}

impl Cap {
    /// The allowance of a holder that has `own` of the `total` cached bytes: what it has now, plus
    /// one of `shares` equal parts of the room under the cap. It is zero if the cap is passed.
    pub(crate) fn allowance(&self, total: u64, own: u64, shares: u64) -> u64 {
        let share = |room: u64| (own + room / shares).min(UNCAPPED - 1);
        self.bytes.map_or(UNCAPPED, |cap| cap.checked_sub(total).map_or(0, share))
    }
}

#[derive(Debug)]
pub(crate) struct Caps {
    /// `max_cached`, over every account.
    overall: Cap,
    /// `max_parked`, for each group of accounts.
    groups: Vec<Cap>,
}

impl Caps {
    pub(crate) fn new(overall: Option<u64>, groups: impl Iterator<Item = Option<u64>>) -> Self {
        let cap = |bytes| Cap { bytes, accounts: Vec::new() };
        Self { overall: cap(overall), groups: groups.map(cap).collect() }
    }

    pub(crate) fn add_account(&mut self, account: usize, group: usize) {
        self.overall.accounts.push(account);
        self.groups[group].accounts.push(account);
    }

    pub(crate) fn set_overall(&mut self, bytes: Option<u64>) {
        self.overall.bytes = bytes;
    }

    pub(crate) fn overall(&self) -> &Cap {
        &self.overall
    }

    pub(crate) fn group(&self, group: usize) -> &Cap {
        &self.groups[group]
    }

    /// The caps that are set: each `max_parked`, and then `max_cached`.
    pub(crate) fn active(&self) -> impl Iterator<Item = &Cap> {
        self.groups.iter().chain([&self.overall]).filter(|cap| cap.bytes.is_some())
    }

    /// The largest page of a group that could ever stay cached.
    pub(crate) fn largest_cached(&self, group: usize) -> u64 {
        self.groups[group].bytes.into_iter().chain(self.overall.bytes).fold(UNCAPPED, u64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allowances_add_up_to_the_cap_at_most() {
        let cap = Cap { bytes: Some(100), accounts: Vec::new() };
        assert_eq!([10, 30, 0].map(|own| cap.allowance(40, own, 3)), [30, 50, 20]);
        assert_eq!(cap.allowance(101, 50, 1), 0);
        assert_eq!(Cap::default().allowance(101, 50, 1), UNCAPPED);
    }

    #[test]
    fn a_page_must_fit_under_both_of_its_caps() {
        let caps = Caps::new(Some(100), [Some(10), None].into_iter());
        assert_eq!([0, 1].map(|group| caps.largest_cached(group)), [10, 100]);
        assert_eq!(caps.active().count(), 2);
    }
}
