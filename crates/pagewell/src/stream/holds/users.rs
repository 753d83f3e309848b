//! The streams and scopes that use one allocation.

use alloc::vec::Vec;

use crate::error::Error;
use crate::scope::ScopeState;
use crate::sync::Arc;

#[derive(Clone, Debug)]
pub(super) struct ScopeUse {
    pub(super) scope: Arc<ScopeState>,
    /// Set if the allocation was reserved within the scope. For a pool of graphs, it is the number
    /// of the graph whose capture reserved it.
    pub(super) born_in: Option<u64>,
}

impl ScopeUse {
    fn stands_for(&self, scope: &Arc<ScopeState>) -> bool {
        Arc::ptr_eq(&self.scope, scope)
            || self.born_in == Some(scope.number) && Arc::ptr_eq(&self.scope, scope.owner())
    }
}

/// What, beside its own stream, uses an allocation.
#[derive(Clone, Debug, Default)]
pub(super) struct Users {
    pub(super) lanes: Vec<u32>,
    pub(super) scopes: Vec<ScopeUse>,
    /// A graph used it, and a graph may be launched on any stream.
    pub(super) all_lanes: bool,
}

impl Users {
    /// Forgets the scopes that have ended. Another thread may end a scope at any time, so `is_open`
    /// is read only once for each.
    pub(super) fn drop_ended_scopes(&mut self) {
        self.scopes.retain(|used| {
            let open = used.scope.is_open();
            self.all_lanes |= !open && used.scope.graph;
            open
        });
    }

    pub(super) fn add_scope(&mut self, scope: &Arc<ScopeState>) -> Result<(), Error> {
        self.drop_ended_scopes();
        if self.scopes.iter().any(|used| used.stands_for(scope)) {
            return Ok(());
        }
        let is_encoders = |used: &ScopeUse| used.born_in.is_some() && !used.scope.graph;
        if !scope.graph && self.scopes.iter().any(is_encoders) {
            return Err(Error::InvalidState(
                "this is a temporary of another encoder that is not yet submitted; reserve memory that encoders share from the manager",
            ));
        }
        self.scopes.push(ScopeUse { scope: scope.clone(), born_in: None });
        Ok(())
    }

    /// Whether it was made in a capture, and no other graph or encoder uses it.
    pub(super) fn is_graph_temporary(&self) -> bool {
        matches!(&self.scopes[..], [used] if used.scope.graph && used.born_in.is_some())
    }
}
