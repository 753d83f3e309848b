//! Reserved bytes, the limit and the caps. Nothing else counts them.
//!
//! Bytes are counted in numbered accounts. The manager opens one for each pool.

mod caps;

use alloc::vec::Vec;

pub(crate) use self::caps::{Cap, Caps, UNCAPPED};

/// The bound on reserved bytes, which makes the difference of any two counts fit in an `i64`.
const MAX_RESERVED: u64 = i64::MAX as u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Account {
    /// Bytes held from the storage, and those that a wake will take again.
    pub(crate) reserved: u64,
    pub(crate) peak: u64,
    /// The pages and frames that make up `reserved`.
    pub(crate) pages: u64,
    /// Bytes of `reserved` that have been evicted, and wait to be released.
    pub(crate) leaving: u64,
    /// The part of `reserved` that a sleep has released, and that the wake will take again.
    pub(crate) asleep: u64,
    /// Bytes of the pool's frames that lie in host memory. They are no part of `reserved`.
    pub(crate) spilled: u64,
    pub(crate) peak_spilled: u64,
}

impl Account {
    /// The reserved bytes that have not been evicted.
    pub(crate) fn staying(&self) -> u64 {
        self.reserved.saturating_sub(self.leaving)
    }
}

#[derive(Debug)]
pub(crate) struct Budget {
    limit: Option<u64>,
    total: Account,
    accounts: Vec<Account>,
}

impl Budget {
    pub(crate) fn new(limit: Option<u64>) -> Self {
        Self { limit, total: Account::default(), accounts: Vec::new() }
    }

    pub(crate) fn open_account(&mut self) {
        self.accounts.push(Account::default());
    }

    pub(crate) fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub(crate) fn set_limit(&mut self, limit: Option<u64>) {
        self.limit = limit;
    }

    pub(crate) fn total(&self) -> Account {
        self.total
    }

    pub(crate) fn account(&self, account: usize) -> Account {
        self.accounts[account]
    }

    /// The bytes that the limit still allows.
    pub(crate) fn room(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX).min(MAX_RESERVED).saturating_sub(self.total.reserved)
    }

    /// The reserved bytes above the limit. There are some only after the limit has been lowered.
    pub(crate) fn overdraft(&self) -> u64 {
        self.total.reserved.saturating_sub(self.limit.unwrap_or(u64::MAX))
    }

    fn change(&mut self, account: usize, change: impl Fn(&mut Account)) {
        change(&mut self.total);
        change(&mut self.accounts[account]);
    }

    /// Counts one page.
    pub(crate) fn add(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| {
            account.reserved += bytes;
            account.pages += 1;
            account.peak = account.peak.max(account.reserved);
        });
    }

    pub(crate) fn remove(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| {
            account.reserved -= bytes;
            account.pages -= 1;
        });
    }

    pub(crate) fn start_leaving(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| account.leaving += bytes);
    }

    pub(crate) fn stop_leaving(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| account.leaving -= bytes);
    }

    pub(crate) fn sleep(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| account.asleep += bytes);
    }

    pub(crate) fn wake(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| account.asleep -= bytes);
    }

    pub(crate) fn add_spilled(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| {
            account.spilled += bytes;
            account.peak_spilled = account.peak_spilled.max(account.spilled);
        });
    }

    pub(crate) fn remove_spilled(&mut self, account: usize, bytes: u64) {
        self.change(account, |account| account.spilled -= bytes);
    }

    pub(crate) fn reset_peaks(&mut self) {
        let all = self.accounts.iter_mut().chain([&mut self.total]);
        all.for_each(|it| (it.peak, it.peak_spilled) = (it.reserved, it.spilled));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_accounts() -> Budget {
        let mut budget = Budget::new(Some(100));
        (0..2).for_each(|_| budget.open_account());
        budget.add(0, 30);
        budget.add(1, 50);
        budget
    }

    #[test]
    fn one_limit_covers_every_account() {
        let mut budget = two_accounts();
        assert_eq!((budget.room(), budget.overdraft()), (20, 0));
        budget.set_limit(Some(60));
        assert_eq!((budget.room(), budget.overdraft()), (0, 20));
    }

    #[test]
    fn leaving_bytes_take_room_until_they_are_removed() {
        let mut budget = two_accounts();
        budget.start_leaving(1, 50);
        assert_eq!((budget.room(), budget.total().leaving), (20, 50));
        budget.stop_leaving(1, 50);
        budget.remove(1, 50);
        assert_eq!(
            budget.total(),
            Account { reserved: 30, peak: 80, pages: 1, ..Account::default() }
        );
        budget.reset_peaks();
        assert_eq!((budget.total().peak, budget.account(1).peak), (30, 0));
    }
}
