//! New pages, for every pool but the virtual one.

use alloc::boxed::Box;
use alloc::format;
use core::mem::ManuallyDrop;

use super::{ADOPTED, Central, Refusal};
use crate::error::Error;
use crate::manager::lane::slot::{PINNED, SlotRef};
use crate::manager::lane::{Ask, Backing, PageEntry};
use crate::pool::{Block, Need};
use crate::request::Request;
use crate::storage::ComputeStorage;

/// More pages than this in one preallocation is a mistake in the configuration.
const MAX_PREALLOCATED: u64 = 1 << 20;

impl<S: ComputeStorage> Central<S> {
    /// What the pool wants for a request, within what the storage and the limit could ever give.
    pub(super) fn need(&self, ask: &Ask<'_>) -> Need {
        let need = self.lanes[ask.lane].lock().pools[ask.pool].pool.get().need(ask.size);
        let spec = &self.specs[ask.pool];
        let size = need
            .size
            .min(spec.largest(self.limit))
            .max(ask.size)
            .next_multiple_of(spec.limits.alignment);
        Need { size, largest: need.largest.max(size), ..need }
    }

    pub(super) fn create_page(&mut self, pool: usize, size: u64) -> Result<PageEntry<S>, Refusal> {
        let kind = self.specs[pool].kind;
        let page = self.acquire(pool, size, |storage| storage.create(kind, size))?;
        let id = self.next_page_id();
        Ok(PageEntry::new(
            &*self.storage,
            id,
            size,
            self.storage.resolve(&page),
            Backing::Page(page),
        ))
    }

    /// Creates the page that a request needs, and serves the request.
    pub(super) fn add_page_for(
        &mut self,
        ask: &Ask<'_>,
        frugal: bool,
    ) -> Result<SlotRef<S>, Refusal> {
        let need = self.need(ask);
        let size = if frugal { ask.size } else { need.size };
        event!("miss: a page of {size} bytes for a request of {}", ask.request.size);
        let mut page = self.create_page(ask.pool, size)?;
        page.single_use = need.single_use;
        self.serve_from(ask, page, None).ok_or_else(|| {
            let state = self.lanes[ask.lane].lock();
            let unused = || {
                format!(
                    "it did not use the page of {size} bytes that it was given for a request of {}",
                    ask.size
                )
            };
            Refusal::Fatal(Error::PoolFailed {
                cause: state.pools[ask.pool].pool.failure().map_or_else(unused, Into::into),
            })
        })
    }

    /// Adds a page and serves a request in one step, so that no other thread takes the page first.
    /// If the page goes unused, it is safe after `busy_until`, or at once.
    pub(super) fn serve_from(
        &mut self,
        ask: &Ask<'_>,
        page: PageEntry<S>,
        busy_until: Option<u64>,
    ) -> Option<SlotRef<S>> {
        let lane = &self.lanes[ask.lane];
        let mut state = lane.lock();
        let key = state.pools[ask.pool].add_page(page, busy_until.unwrap_or(0));
        let slot = state.place(ask, Some(lane));
        let instance = &mut state.pools[ask.pool];
        if instance.pages[key].users == 0 {
            let page = instance.remove_page(key);
            drop(state);
            self.retire_page(ask.lane, ask.pool, page);
        }
        slot
    }

    /// Gets the memory that the configuration asks for ahead of time, on the default stream. An
    /// error comes with the index of the pool's configuration and the bytes that it asked for.
    pub(crate) fn preallocate(&mut self) -> Result<(), (usize, u64, Refusal)> {
        for at in 0..self.plans.len() {
            let bytes = self.plans[at].preallocate;
            if bytes > 0 {
                self.preallocate_pool(at, bytes).map_err(|refusal| (at, bytes, refusal))?;
            }
        }
        Ok(())
    }

    fn preallocate_pool(&mut self, at: usize, bytes: u64) -> Result<(), Refusal> {
        let plan = &self.plans[at];
        let route = self
            .route(plan.kind.unwrap_or_default(), plan.lifetime.unwrap_or_default())
            .map_err(Refusal::Fatal)?;
        let unreached =
            Error::InvalidState("earlier pools take all requests of its kind and lifetime");
        let pool = (route.first..self.specs.len())
            .find(|&pool| self.specs[pool].plan == Some(at))
            .ok_or(Refusal::Fatal(unreached))?;
        let spec = &self.specs[pool];
        if bytes > self.room() {
            return Err(Refusal::Limit);
        }
        if bytes > spec.limits.capacity.unwrap_or(1 << 56) {
            return Err(Refusal::Storage);
        }
        if spec.is_virtual() {
            return self.add_frames(0, pool, bytes, true, true);
        }
        let unit = spec.limits.alignment;
        let size = spec
            .strategy
            .preallocated_page(bytes, spec.up_to)
            .min(spec.largest(None))
            .max(1)
            .next_multiple_of(unit);
        if bytes / size > MAX_PREALLOCATED {
            return Err(Refusal::Fatal(Error::InvalidState("it would take over a million pages")));
        }
        for _ in 0..bytes.div_ceil(size) {
            let mut page = self.create_page(pool, size)?;
            page.preallocated = true;
            self.lanes[0].lock().pools[pool].add_page(page, 0);
        }
        Ok(())
    }

    /// Makes an allocation that is the whole of a page which no pool placed it in.
    pub(super) fn allocate_whole(
        &mut self,
        pool: usize,
        request: &Request<'_>,
        mut page: PageEntry<S>,
    ) -> SlotRef<S> {
        let ask = Ask { request, lane: request.stream.lane as usize, pool, size: 0 };
        let lane = &self.lanes[ask.lane];
        let mut state = lane.lock();
        state.prepare(&ask, lane);
        page.single_use = true;
        let key = state.pools[pool].add_page(page, 0);
        let slot = state.finish(&ask, Block::new(key, 0, 0), true);
        state.slots.data(slot).flags |= PINNED;
        slot
    }

    /// Wraps memory of the caller's. Its page has no bytes, as far as the accounts go.
    pub(crate) fn adopt(
        &mut self,
        request: &Request<'_>,
        resource: S::Resource,
        owner: Box<dyn Send>,
    ) -> SlotRef<S> {
        let id = self.next_page_id();
        let page = PageEntry::new(
            &*self.storage,
            id,
            0,
            resource,
            Backing::Adopted(ManuallyDrop::new(owner)),
        );
        self.allocate_whole(ADOPTED, &request.align(1), page)
    }
}
