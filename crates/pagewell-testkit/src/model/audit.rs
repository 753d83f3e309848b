//! The checks that follow an operation.

use std::collections::HashSet;

use pagewell::Usage;

use super::allocation::{Allocation, Keeper};
use super::ledger::{Span, span_of};
use super::state::Model;
use crate::failure::{Checked, Failure, ensure};
use crate::faulty::Event;

impl Model {
    /// Checks the storage calls that were made since the last time.
    pub(super) fn absorb(&mut self) -> Checked {
        let events = self.storage.state().events.replace(Vec::new()).unwrap_or_default();
        let capturing = self.recording.is_some();
        let mut fresh = HashSet::new();
        for event in events {
            match event {
                Event::Created(resource)
                | Event::CreatedOnHost(resource)
                | Event::RangeReserved(resource) => _ = fresh.insert(resource),
                Event::HostWaited if !self.may_wait => return Err(Failure::new("the host waited")),
                // A failed request may release what it has just created, even during a capture,
                // because no graph can have used that memory.
                Event::Released(resource) if fresh.contains(&resource) => {}
                Event::Mapped { .. } => {}
                _ => ensure!(!capturing, "{event:?} would break the capture"),
            }
            let Some(gone) = self.ledger.apply(&event) else { continue };
            let claimed = self.allocations.iter().any(|allocation| allocation.claims(&gone));
            ensure!(!claimed || self.may_empty, "{event:?} took memory that is still in use");
            let locked = |page| Span::whole(page) == gone;
            ensure!(
                !self.locks.iter().any(|lock| lock.page.is_some_and(locked)),
                "a locked page went"
            );
        }
        let announced =
            std::mem::take(&mut *self.announced.lock().expect("nothing panics under it"));
        for page in announced {
            let Some((resource, gone)) = self.page_ids.get_mut(&page) else { continue };
            ensure!(!*gone && !self.ledger.exists(*resource), "{page:?} was announced wrongly");
            *gone = true;
        }
        self.device.violations().first().map_or(Ok(()), |violation| Err(Failure::new(violation)))
    }

    /// Checks that an allocation is where it was, with the bytes that it had.
    pub(super) fn verify(&self, at: usize) -> Checked {
        let allocation = &self.allocations[at];
        let Some(binding) = allocation.bind() else { return Ok(()) };
        let (place, was) = (span_of(&binding), allocation.place);
        ensure!(Some(place) == was, "an allocation moved from {was:?} to {place:?}");
        self.verify_shares(allocation)?;
        if self.asleep {
            return Ok(());
        }
        let shut_out =
            self.peers.iter().find(|&&peer| !self.device.is_reachable_from(peer, &binding));
        ensure!(shut_out.is_none(), "the peer {shut_out:?} cannot reach {place:?}");
        ensure!(self.device.holds(&binding, allocation.tag), "{place:?} lost its bytes");
        ensure!(
            allocation
                .handle()
                .is_none_or(|handle| handle.is_unique() == (allocation.owners() == 1)),
            "`is_unique` is wrong, with {} owners",
            allocation.owners()
        );
        Ok(())
    }

    fn verify_shares(&self, allocation: &Allocation) -> Checked {
        for keeper in &allocation.keepers {
            if let Keeper::Shared(opened, _) = keeper {
                ensure!(
                    self.device.holds(&opened.theirs.bind(), allocation.tag),
                    "another process sees other bytes in {:?}",
                    allocation.place
                );
            }
        }
        Ok(())
    }

    /// Checks the counters and, if `thorough`, every allocation and the manager's own invariants.
    pub(super) fn audit(&mut self, thorough: bool) -> Checked {
        // Binding memory on a stream under capture would put it in the graph.
        let free = |&at: &usize| thorough && self.capture_on(self.allocations[at].stream).is_none();
        (0..self.allocations.len()).filter(free).try_for_each(|at| self.verify(at))?;
        let Some(memory) = &self.memory else { return Ok(()) };
        let usage = memory.usage();
        self.reach.note_activity(&usage.activity);
        self.reach.fallbacks = usage.mapping_refusal.is_some().into();
        self.check_counters(&usage.total)
            .map_err(|why| Failure::new(format_args!("{why}\n{usage}")))?;
        self.check_spilled_bytes(usage.total.bytes_spilled, thorough)?;
        let on_host = self.device.stats().bytes_on_host;
        ensure!(usage.bytes_on_host == on_host, "the host holds {on_host} bytes\n{usage}");
        let sum =
            |of: fn(&Usage) -> u64| usage.pools.iter().map(|pool| of(&pool.usage)).sum::<u64>();
        ensure!(
            sum(|pool| pool.bytes_reserved) == usage.total.bytes_reserved
                && sum(|pool| pool.bytes_in_use) == usage.total.bytes_in_use,
            "the pools do not add up to the total\n{usage}"
        );
        if thorough {
            memory.validate().map_err(Failure::new)?;
            let labelled: u64 = memory.live_by_label().iter().map(|label| label.bytes_in_use).sum();
            ensure!(labelled == usage.total.bytes_in_use, "the labels add up to {labelled}");
            let pages = memory.snapshot().pages;
            let blocks = pages.iter().flat_map(|page| &page.blocks).filter(|block| !block.pending);
            let (ids, bytes): (HashSet<u64>, Vec<u64>) = blocks.map(|b| (b.id, b.size)).unzip();
            ensure!(
                ids.len() as u64 == usage.total.number_allocs
                    && bytes.iter().sum::<u64>()
                        == usage.total.bytes_in_use + usage.total.bytes_padding,
                "the snapshot does not match the counters\n{usage}"
            );
        }
        Ok(())
    }

    fn check_counters(&self, usage: &Usage) -> Checked {
        let live = || self.allocations.iter().filter(|allocation| allocation.is_live());
        let (least, most) = live().fold((0, 0u64), |sum, allocation| {
            (sum.0 + allocation.counted.0, sum.1.saturating_add(allocation.counted.1))
        });
        let (count, held) = (live().count() as u64, self.storage.bytes_reserved());
        ensure!(usage.number_allocs == count, "{count} allocations are live");
        ensure!((least..=most).contains(&usage.bytes_in_use), "{least} bytes are live");
        ensure!(usage.bytes_reserved == held, "the storage holds {held} bytes");
        let pages = self.ledger.pages();
        ensure!(self.asleep || usage.pages == pages, "the storage holds {pages} pages");
        let free = usage.bytes_cached + usage.bytes_preallocated + usage.bytes_pending;
        ensure!(
            usage.bytes_in_use + usage.bytes_padding + free
                <= held + usage.bytes_asleep + usage.bytes_spilled,
            "the parts pass the whole"
        );
        ensure!(
            usage.bytes_cached <= self.max_cached.unwrap_or(u64::MAX),
            "the cache passes its cap"
        );

        let peak_held = self.peak_held.max(self.storage.state().peak_bytes);
        ensure!(usage.peak_bytes_reserved == peak_held, "the storage's peak is {peak_held}");
        let most = if self.exact && self.registered == 0 {
            self.peak_live
        } else {
            peak_held + usage.peak_bytes_spilled
        };
        ensure!(
            (self.peak_live..=most).contains(&usage.peak_bytes_in_use),
            "the live peak is {}, not {}",
            self.peak_live,
            usage.peak_bytes_in_use
        );
        let made = self.reach.allocations;
        ensure!(
            !self.exact || (usage.hits + usage.misses, usage.returns) == (made, made - count),
            "{made} allocations were made"
        );
        Ok(())
    }
}
