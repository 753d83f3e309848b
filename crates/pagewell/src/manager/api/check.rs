//! A reserve in the check mode, and the calls that only this mode has.

use core::future::poll_fn;
use core::task::Poll;
use core::time::Duration;

use super::{Handle, MemoryManagement};
use crate::check::Finding;
use crate::error::Error;
use crate::manager::check::{Checking, Site};
use crate::manager::router::check_alignment;
use crate::request::{Margins, Placement, Request};
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// A request that waits for freed memory polls the device without a pause for this long, since a sleep
/// lasts longer than most kernels do. After that it sleeps for `PAUSE` between two polls.
const EAGER: Duration = Duration::from_millis(10);
const PAUSE: Duration = Duration::from_micros(100);
/// The addresses that are reserved behind a guarded allocation. They exceed any frame, so some stay
/// unmapped however the last frame is rounded.
const GUARD_GRANULES: u64 = 16;

/// Whether a request that failed with margins should be tried without. A request that fits only
/// without them, or that needs no memory, must not fail because of the mode.
fn may_fit_plainly(request: &Request<'_>, error: &Error) -> bool {
    matches!(error, Error::TooLarge { .. }) || request.size == 0
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Waits for the work of every stream, and then examines every margin and all the memory that is
    /// held back. Returns the number of faults that the [check mode](crate::check) has reported since
    /// the manager was made. During a graph capture it does not wait, and with the mode off it returns
    /// zero.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if the device fails.
    pub fn check(&self) -> Result<u64, Error> {
        self.shared().checking().map_or(Ok(0), |checking| Ok(checking.wait_and_examine()?))
    }

    /// Has the [check mode](crate::check) list the live allocations as leaks, by the place where they were
    /// made, and those that an encoder or a graph still holds. It does so by itself when the manager is
    /// dropped or the process ends.
    pub fn report_leaks(&self) {
        self.shared().checking().iter().for_each(Checking::list_leaks);
    }

    /// Sets the callback that gets each finding of the [check mode](crate::check), in place of standard
    /// error. It runs with no lock held, inside whichever call or drop makes the finding. A panic in it
    /// is caught.
    pub fn on_finding(&self, callback: impl Fn(&Finding) + Send + Sync + 'static) {
        let callback = Arc::new(callback);
        self.shared().checking().iter().for_each(|checking| checking.listen(callback.clone()));
    }

    pub(super) fn reserve_checked(
        &self,
        checking: &Checking<'_, S>,
        request: &Request<'_>,
        may_wait: bool,
    ) -> Result<Handle<S>, Error> {
        check_alignment(request)?;
        let (made, mut since) = (Site::of(request), None);
        while checking.is_backed_up(&mut since) && may_wait {
            match since.is_some_and(|since| since.elapsed() < EAGER) {
                true => std::thread::yield_now(),
                false => std::thread::sleep(PAUSE),
            }
        }
        let served = match checking.margins(request) {
            Some(margins) => self
                .reserve_guarded(checking, request, margins)
                .unwrap_or_else(|| {
                    let padded = self.reserve_plainly(&request.with_margins(margins), may_wait);
                    padded.map(|handle| (handle, Some(margins)))
                })
                .or_else(|error| match may_fit_plainly(request, &error) {
                    true => self.reserve_plainly(request, may_wait).map(|handle| (handle, None)),
                    false => Err(error),
                }),
            None => self.reserve_plainly(request, may_wait).map(|handle| (handle, None)),
        };
        self.admit(checking, request, made, served)
    }

    pub(super) async fn reserve_checked_async(
        &self,
        request: &Request<'_>,
    ) -> Result<Handle<S>, Error> {
        check_alignment(request)?;
        // The result is not kept across an `await`, since it is not `Send`.
        let checking = || self.shared().checking().expect("the mode is on");
        let (made, mut since) = (Site::of(request), None);
        poll_fn(|context| {
            if !checking().is_backed_up(&mut since) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        let mut margins = checking().margins(request);
        let guarded = margins.and_then(|it| self.reserve_guarded(&checking(), request, it));
        if let Some(served @ Ok(_)) = guarded {
            return self.admit(&checking(), request, made, served);
        }
        let padded = margins.map_or(*request, |margins| request.with_margins(margins));
        let mut served = self.reserve_plainly_async(&padded).await;
        if margins.is_some() && served.as_ref().is_err_and(|it| may_fit_plainly(request, it)) {
            margins = None;
            served = self.reserve_plainly_async(request).await;
        }
        self.admit(&checking(), request, made, served.map(|handle| (handle, margins)))
    }

    /// Serves a request from a mapping of its own, if guard pages are wanted and it can have one. A
    /// scope could not reuse such memory, so its temporaries have none.
    #[expect(clippy::type_complexity, reason = "it is what `admit` takes")]
    fn reserve_guarded(
        &self,
        checking: &Checking<'_, S>,
        request: &Request<'_>,
        margins: Margins,
    ) -> Option<Result<(Handle<S>, Option<Margins>), Error>> {
        let granule = self.storage().limits(request.kind).ok()?.granularity?;
        if !checking.wants_guard_pages()
            || request.placement != Placement::Pooled
            || request.scope.is_some()
            || request.align > granule
            || self.shared().lock().fences.in_capture()
        {
            return None;
        }
        let needed =
            request.size.checked_next_multiple_of(margins.front)?.checked_add(margins.front)?;
        let addresses = request.size(needed.checked_add(GUARD_GRANULES * granule)?);
        let mut buffer = self.reserve_growable(addresses).ok().filter(|it| it.grows_in_place())?;
        if let Err(error) = buffer.resize(needed) {
            return Some(Err(error));
        }
        let mut handle = buffer.into_mapped()?;
        let lane = &self.shared().lanes[request.stream.lane];
        let back = lane.lock().move_to_end(&mut handle.allocation, request.size);
        Some(Ok((handle, Some(Margins { back, ..margins }))))
    }

    fn admit(
        &self,
        checking: &Checking<'_, S>,
        request: &Request<'_>,
        made: Site,
        served: Result<(Handle<S>, Option<Margins>), Error>,
    ) -> Result<Handle<S>, Error> {
        let (handle, margins) = served.map_err(|error| checking.explain(request, error))?;
        checking.admit(&handle.allocation, request, margins, made)?;
        Ok(handle)
    }
}
