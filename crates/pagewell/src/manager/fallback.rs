//! Where the storage says that it can map and then refuses, `auto` goes on with a sliced pool.
//!
//! What the virtual pool holds stays valid, and is released as it falls idle.

use super::router::Route;
use super::shared::Locked;
use crate::backing::{Refusal, Spec};
use crate::config::Strategy;
use crate::error::Error;
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::Ask;

/// A try of a request on plain pages, after mapped ones were refused.
pub(super) struct Trial<'a> {
    route: &'a Route,
    pub(super) pool: usize,
    cause: StorageError,
    /// If the trial succeeds, mapping was at fault, and not a device that was full for a moment.
    conclusive: bool,
}

impl<'a, S: ComputeStorage> Locked<'a, S> {
    /// Prepares a trial, if the refusal calls for one. A lack of memory does so only once it is
    /// `repeated`.
    pub(super) fn begin_trial(
        &mut self,
        ask: &Ask<'_>,
        refusal: &Refusal,
        repeated: bool,
    ) -> Option<Trial<'a>> {
        let (cause, conclusive) = match refusal {
            _ if !self.pools.specs()[ask.pool].may_fall_back => return None,
            Refusal::Fatal(Error::Storage(
                cause @ (StorageError::Failed(_) | StorageError::Unsupported(_)),
            )) => (cause.clone(), true),
            Refusal::Storage if repeated => (
                StorageError::Failed(
                    "it had room for plain pages, and none for mapped ones".into(),
                ),
                self.pools.backing(ask.pool).frames() == 0,
            ),
            _ => return None,
        };
        let route = self.shared.router.route(ask.request)?;
        let pool = *route.fallback.call_once(|| {
            self.take_census();
            let (number, strategy) =
                (self.pools.specs().len(), Strategy::Sliced { page_size: None });
            let like = self.pools.specs()[ask.pool].clone();
            self.add_pool(Spec {
                number,
                strategy,
                may_fall_back: false,
                is_fallback: true,
                maps_pages: false,
                ..like
            });
            number
        });
        let fits = ask.size <= self.pools.specs()[pool].largest(self.device.budget.limit());
        (fits && self.add_instance(ask.lane, pool).is_ok()).then_some(Trial {
            route,
            pool,
            cause,
            conclusive,
        })
    }

    /// Plain pages have served the request.
    pub(super) fn conclude_trial(&mut self, trial: Trial<'_>) {
        if trial.conclusive {
            event!(self.device, "auto goes on without mapping: {}", trial.cause);
            trial.route.divert(trial.pool);
            self.mapping_refusal.get_or_insert(trial.cause);
        }
    }
}
