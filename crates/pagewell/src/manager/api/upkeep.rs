//! Giving memory back on request.

use super::MemoryManagement;
use crate::error::Error;
use crate::manager::shared::Locked;
use crate::storage::ComputeStorage;

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Runs a cleanup pass over every pool now. Passes otherwise run only during reserves, so a
    /// runtime that has gone idle can call this, or set
    /// [`cleanup_idle`](crate::MemoryConfiguration::cleanup_idle). It never waits for the device.
    pub fn cleanup(&self) {
        self.shared().clock.read();
        let mut central = self.shared().lock();
        central.progress();
        central.run_passes(true);
        central.restore_caps();
    }

    /// Releases all memory that can be released, waiting for submitted work if necessary. That
    /// includes preallocated pages, and the host memory that is kept for the next sleep or spill. During a graph
    /// capture it does nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if a wait or an unmapping fails. What could not be released stays counted,
    /// and a later call tries again.
    pub fn trim(&self) -> Result<(), Error> {
        let Some(mut central) = self.begin_trim() else { return Ok(()) };
        let trimmed = central.trim_with_host_frames();
        central.restore_caps();
        drop(central);
        self.examine_margins();
        Ok(trimmed?)
    }

    /// Like [`trim`](Self::trim), and awaits the device where that would block.
    pub async fn trim_async(&self) -> Result<(), Error> {
        if self.begin_trim().is_some() {
            self.shared().trim_async().await?;
            if self.shared().lock().evict_host_frames() {
                self.shared().trim_async().await?;
            }
            self.examine_margins();
        }
        Ok(())
    }

    /// Has the check mode, if it is on, look for faults without waiting for any stream.
    pub(super) fn examine_margins(&self) {
        #[cfg(feature = "std")]
        self.shared().checking().iter().for_each(|checking| _ = checking.examine_all());
    }

    /// Takes the central lock, and has the policy forget its peaks. Returns `None` during a
    /// capture.
    fn begin_trim(&self) -> Option<Locked<'_, S>> {
        #[cfg(feature = "std")]
        self.shared().record(|recorder| recorder.mark("trim"));
        let mut central = Some(self.shared().lock()).filter(|it| !it.fences.in_capture())?;
        central.forget_demand();
        if !central.sleep.is_asleep() {
            central.release_host_spares();
        }
        Some(central)
    }

    /// Changes the cap on cached bytes. Any excess is released, oldest first, waiting for submitted
    /// work where it must.
    pub fn set_max_cached(&self, bytes: Option<u64>) -> Result<(), Error> {
        let mut central = self.shared().lock();
        central.service();
        let leaving = central.device.budget.total().leaving;
        central.set_max_cached(bytes);
        if central.device.budget.total().leaving > leaving {
            central.drain_within_caps()?;
        }
        Ok(())
    }

    /// Changes the limit. If more is reserved, cached pages are released; live memory is not
    /// touched, so the manager may stay above the limit until enough is freed.
    pub fn set_limit(&self, bytes: Option<u64>) -> Result<(), Error> {
        let mut central = self.shared().lock();
        central.device.budget.set_limit(bytes);
        central.progress();
        while central.device.budget.overdraft() > 0 {
            central.drain_within_caps()?;
            let lent = central.tally(None).lent;
            let budget = &central.device.budget;
            let (pools, excess) =
                (central.all_pools(), budget.overdraft().saturating_sub(budget.total().leaving));
            let pages = central.oldest_idle(pools, excess, |_| true);
            central.evict(pages);
            let spare = central.pools.growable.spare_bytes();
            central.drain_within_caps()?;
            // Go round again only if more has become evictable: a returned loan may have left the
            // lender's page idle, and a dropped growable buffer may have left cached frames.
            if central.tally(None).lent >= lent && central.pools.growable.spare_bytes() <= spare {
                break;
            }
        }
        central.restore_caps();
        Ok(())
    }
}
