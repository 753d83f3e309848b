//! Allocations that take a whole page of their own and bypass the pools: adopted and imported
//! memory, growable buffers, and empty allocations.

use alloc::boxed::Box;

use super::{Handle, MemoryManagement};
use crate::backing::ADOPTED;
use crate::error::Error;
use crate::manager::central::Central;
use crate::request::Request;
use crate::storage::{ComputeStorage, Sharing};
use crate::stream::{Ask, PageEntry};

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Serves a request for zero bytes after the pools have refused even their smallest block. Such
    /// an allocation needs no memory, only some resource for its bindings to return. For any other
    /// request this returns `refusal`.
    pub(super) fn reserve_nothing(
        &self,
        request: &Request<'_>,
        refusal: Error,
    ) -> Result<Handle<S>, Error> {
        if request.size > 0 || !matches!(refusal, Error::OutOfMemory(_) | Error::TooLarge { .. }) {
            return Err(refusal);
        }
        self.reserve_whole(ADOPTED, &request.align(1), |central| {
            let specs = central.pools.specs();
            let suits = |pool: usize| {
                let spec = &specs[pool];
                spec.plan.is_some()
                    && spec.kind == request.kind
                    && spec.limits.sharing == Sharing::Free
            };
            let any_page = || {
                central.lanes.iter().find_map(|lane| {
                    let state = lane.lock_untracked();
                    let instances = state.stock.instances().filter(|(pool, _)| suits(*pool));
                    let mut pages = instances.flat_map(|(_, instance)| instance.pages().iter());
                    pages.next().map(|(_, page)| page.resource.clone())
                })
            };
            let resource = self.storage().empty_resource(request.kind).or_else(any_page);
            Ok(central.pools.adopted.add(
                &mut central.device,
                resource.ok_or(refusal)?,
                Box::new(()),
            ))
        })
    }

    /// Makes an allocation that covers the whole of the page that `make_page` returns.
    pub(super) fn reserve_whole(
        &self,
        pool: usize,
        request: &Request<'_>,
        make_page: impl FnOnce(&mut Central<S>) -> Result<PageEntry<S::Resource>, Error>,
    ) -> Result<Handle<S>, Error> {
        let mut central = self.shared().lock();
        central.sleep.check_awake()?;
        let ask = Ask { request, lane: central.check_stream(request.stream)?, pool, size: 0 };
        central.add_instance(ask.lane, pool)?;
        let page = make_page(&mut central)?;
        let allocation = central.lanes[ask.lane].lock_for(&ask).place_whole(&ask, page);
        drop(central);
        Ok(self.issue(allocation))
    }

    /// Wraps memory that something else owns, so that it can be used like the manager's own.
    /// `request` gives its size, stream and label. The bytes do not count towards the limit or the
    /// counters.
    ///
    /// `owner` is dropped once the last handle is gone and the device has finished with the memory.
    /// It is leaked if a scope that uses the memory outlives the manager.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the first bytes of `resource`, as many as `request` asks for, are
    /// valid for this storage, and no Rust reference points into them.
    pub unsafe fn adopt<'a>(
        &self,
        resource: S::Resource,
        request: impl Into<Request<'a>>,
        owner: impl Send + 'static,
    ) -> Result<Handle<S>, Error> {
        // The owner stays outside the closure. If the stream is refused, it is then dropped in this
        // function, with no lock held.
        let mut owner: Option<Box<dyn Send>> = Some(Box::new(owner));
        self.reserve_whole(ADOPTED, &request.into().align(1), |central| {
            let owner = owner.take().expect("one page is made");
            Ok(central.pools.adopted.add(&mut central.device, resource, owner))
        })
    }
}
