//! The operations on handles, slices, bindings and locks.

use pagewell::Error;

use super::allocation::{Allocation, Keeper};
use super::ledger::span_of;
use super::state::{Lock, Model, index};
use crate::failure::{Checked, Failure, ensure};
use crate::sequence::op::{Op, Verb};

impl Model {
    pub(super) fn add_keeper(&mut self, op: &Op) -> Checked {
        let usable = |allocation: &Allocation| {
            allocation.handle().is_some()
                || (op.verb == Verb::Bind && allocation.growable().is_some())
        };
        let Some(at) = self.pick(op.item, usable) else { return Ok(()) };
        let allocation = &self.allocations[at];
        let keeper = match (op.verb, allocation.handle()) {
            (Verb::Clone, Some(handle)) => Some(Keeper::Handle(handle.clone())),
            (Verb::Slice, Some(handle)) => {
                ensure!(handle.slice(..=handle.len()).is_err(), "a slice passes the end");
                let start = op.size % (handle.len() + 1);
                let slice = handle.slice(start..)?;
                let whole = span_of(&handle.bind());
                match (slice.bind(), start.is_multiple_of(self.limits.alignment)) {
                    (Ok(part), true) => ensure!(
                        (part.offset(), part.size()) == (whole.start + start, handle.len() - start),
                        "the slice at {start} of {whole:?} binds as {part:?}"
                    ),
                    (Err(Error::Misaligned { .. }), false) => {}
                    (outcome, _) => {
                        return Err(Failure::new(format!("at {start}: {outcome:?}")));
                    }
                }
                Some(Keeper::Slice(slice))
            }
            _ => allocation.bind().map(Keeper::Binding),
        };
        self.allocations[at].keepers.extend(keeper);
        self.verify(at)
    }

    /// Drops one of the things that keep an allocation alive.
    pub(super) fn drop_keeper(&mut self, op: &Op) -> Checked {
        let Some(at) = self.pick(op.item, |allocation| !allocation.keepers.is_empty()) else {
            return Ok(());
        };
        self.verify(at)?;
        let allocation = &mut self.allocations[at];
        // A growable buffer goes last, since only it knows its present length.
        let first = usize::from(allocation.growable().is_some() && allocation.keepers.len() > 1);
        let which = index(op.item / 16, allocation.keepers.len() - first).unwrap_or(0);
        allocation.keepers.remove(first + which);
        self.forget_unclaimed();
        Ok(())
    }

    pub(super) fn export(&mut self, op: &Op) -> Checked {
        let Some(at) = self.pick(op.item, |allocation| allocation.handle().is_some()) else {
            return Ok(());
        };
        let allocation = &mut self.allocations[at];
        let exported = allocation.handle().map(|handle| handle.export());
        let place = allocation.place.map(|place| (place.resource, place.start));
        ensure!(exported == place, "it lies at {place:?}, and exports {exported:?}");
        allocation.exported = true;
        Ok(())
    }

    pub(super) fn lock(&mut self, op: &Op) -> Checked {
        let at = self.pick(op.item, |allocation| allocation.handle().is_some());
        let (Some(at), Some(memory)) = (at, &self.memory) else { return Ok(()) };
        let (allocation, mut guard) = (&mut self.allocations[at], memory.lock());
        allocation.handle().map_or(Ok(()), |handle| guard.add(handle))?;
        let snapshot = memory.snapshot();
        // A page that is mapped has an address range to itself.
        let is_mapped_page = |resource| {
            let mut pages = snapshot
                .pages
                .iter()
                .filter(|page| self.page_ids.get(&page.id).is_some_and(|it| it.0 == resource));
            pages.any(|page| {
                !["virtual", "growable", "adopted"]
                    .contains(&&*snapshot.usage.pools[page.pool].name)
            })
        };
        let page = allocation
            .place
            .map(|place| place.resource)
            .filter(|&r| self.ledger.is_page(r) || is_mapped_page(r));
        allocation.locks += usize::from(page.is_none());
        self.locks.push(Lock { _guard: guard, page, tag: allocation.tag });
        Ok(())
    }

    pub(super) fn unlock(&mut self, item: u64) {
        let Some(at) = index(item, self.locks.len()) else { return };
        let lock = self.locks.remove(at);
        let kept = self.pick(0, |allocation| lock.page.is_none() && allocation.tag == lock.tag);
        kept.into_iter().for_each(|at| self.allocations[at].locks -= 1);
        drop(lock);
        self.forget_unclaimed();
    }
}
