//! Gives a step that repeats the same buffers again, even while other steps are under way.
//!
//! The manager already serves a lone thread the same way each time. But a runtime that records
//! ahead has several steps under way, on several threads. Their requests and frees interleave
//! differently each time, so each step would get a new mix of buffers, and miss the bind groups.
//!
//! Here a *step* is all that a thread requests before it finishes an encoder. The step claims a
//! *set*, and keeps it until that encoder is submitted. A request's *role* is its position in the
//! step and its size, and each set remembers which page has served each role:
//!
//! ```text
//! role     0: 4 B   1: 3 KiB   2: 3 KiB
//! set 0    page 1   page 2     page 3
//! set 1    page 4   page 6     page 5
//! ```
//!
//! A set holds no memory. Its pages are cached by the manager like any others, and if one is gone
//! or in use, the request is served in the usual way.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use foldhash::HashMap;
use pagewell::{Error, PageId, Request};

use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::lock::lock;

/// The most steps that can be under way at once, and each have a set. Further ones share the last.
const SETS: usize = 16;
/// A role has a second page, for when a buffer of the set's last step is still alive. A result that
/// is being read is such a buffer.
const PAGES_OF_ROLE: usize = 2;
/// With sizes that never repeat the roles would grow without end, so they are forgotten at this
/// many.
const MOST_ROLES: usize = 1 << 16;

/// Bounds the cost of one request.
const MOST_PASSED_OVER: usize = 256;

/// A request's position in its step, and its size.
type Role = (u64, u64);

/// Keeps a set from other steps for as long as it lives.
#[derive(Debug)]
pub(super) struct Claim(Arc<()>);

/// A set, and the number of one of its steps.
type Turn = (usize, u64);

#[derive(Debug)]
struct Step {
    turn: Turn,
    claim: Claim,
    requests: u64,
}

/// A thread's present step in each pool.
type Steps = RefCell<Vec<(Weak<Mutex<Table>>, Step)>>;

thread_local! {
    static STEPS: Steps = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Debug, Default)]
struct Set {
    claim: Weak<()>,
    steps: u64,
}

#[derive(Debug, Default)]
struct Table {
    sets: Vec<Set>,
    /// The pages of each role, each with its set. An entry counts only while `owners` agrees.
    roles: HashMap<Role, Vec<(usize, PageId)>>,
    /// The step that last had each page in a role. A page belongs to that step's set alone.
    owners: HashMap<PageId, Turn>,
}

impl Table {
    fn is_free(&self, set: usize) -> bool {
        self.sets.get(set).is_none_or(|set| set.claim.strong_count() == 0)
    }

    /// The pages of a role in the sets that `admits`.
    fn pages(&self, role: Role, admits: impl Fn(usize) -> bool) -> Vec<(usize, PageId)> {
        let is_owned = |set, page| self.owners.get(&page).is_some_and(|&(owner, _)| owner == set);
        let pages = self.roles.get(&role).into_iter().flatten().copied();
        pages.filter(|&(set, page)| admits(set) && is_owned(set, page)).collect()
    }

    /// Starts a step in the set `wanted` or, if that is taken, in the first free one.
    fn start(&mut self, wanted: Option<usize>) -> Step {
        let set = wanted.into_iter().chain(0..SETS).find(|&set| self.is_free(set));
        let (set, claim) = (set.unwrap_or(SETS - 1), Claim(Arc::new(())));
        self.sets.resize(self.sets.len().max(set + 1), Set::default());
        let steps = self.sets[set].steps + 1;
        self.sets[set] = Set { claim: Arc::downgrade(&claim.0), steps };
        Step { turn: (set, steps), claim, requests: 0 }
    }

    /// Whether a step should pass `page` over for `role`. It should if the role repeats among steps
    /// side by side, the page would join it, and a recent step had the page in another role. That
    /// role will want the page again, so the two would keep taking it from each other.
    fn is_wanted_elsewhere(&self, page: PageId, role: Role, turn: Turn) -> bool {
        let is_recent =
            |&(set, step): &Turn| (set, step) != turn && step + 1 >= self.sets[set].steps;
        self.sets.len() > 1
            && self.owners.get(&page).is_some_and(is_recent)
            && self.roles.contains_key(&role)
            && self.pages(role, |set| set == turn.0).len() < PAGES_OF_ROLE
    }

    fn note(&mut self, role: Role, page: PageId, turn @ (set, _): Turn) {
        if !self.roles.get(&role).is_some_and(|pages| pages.contains(&(set, page))) {
            let mut pages = self.pages(role, |_| true);
            if pages.iter().filter(|&&(owner, _)| owner == set).count() >= PAGES_OF_ROLE {
                return;
            }
            if self.roles.len() >= MOST_ROLES {
                self.roles.clear();
            }
            pages.push((set, page));
            self.roles.insert(role, pages);
        }
        self.owners.insert(page, turn);
    }
}

fn page_of(handle: &WgpuHandle) -> PageId {
    handle.bind().page_id()
}

#[derive(Debug)]
pub(super) struct Repeats(Arc<Mutex<Table>>);

impl Repeats {
    pub(super) fn new(memory: &WgpuMemory) -> Self {
        let table = Arc::<Mutex<Table>>::default();
        let seen = Arc::downgrade(&table);
        memory.on_release(move |page| {
            seen.upgrade().iter().for_each(|it| _ = lock(it).owners.remove(&page))
        });
        Self(table)
    }

    pub(super) fn reserve(
        &self,
        memory: &WgpuMemory,
        request: Request<'_>,
    ) -> Result<WgpuHandle, Error> {
        let step = self.take_step();
        let role = (step.as_ref().map_or(0, |step| step.requests), request.bytes());
        // A step's first request chooses among the free sets, so that the step gets one whose
        // buffers have all come back.
        let table = lock(&self.0);
        let known = table
            .pages(role, |set| step.as_ref().map_or(table.is_free(set), |it| it.turn.0 == set));
        drop(table);
        let pages: Vec<PageId> = known.iter().map(|&(_, page)| page).collect();
        let again = (!pages.is_empty()).then(|| memory.reserve_in(request, &pages)).flatten();
        let step = step.unwrap_or_else(|| {
            let page = again.as_ref().map(page_of);
            let set = known.iter().find(|&&(_, known)| Some(known) == page).map(|&(set, _)| set);
            lock(&self.0).start(set)
        });
        let handle = again.map_or_else(|| self.reserve_anew(memory, request, role, step.turn), Ok);
        if let Ok(page) = handle.as_ref().map(page_of) {
            lock(&self.0).note(role, page, step.turn);
        }
        let step = Step { requests: step.requests + 1, ..step };
        let _ = STEPS.try_with(|steps| steps.borrow_mut().push((Arc::downgrade(&self.0), step)));
        handle
    }

    /// Serves a request whose own pages are gone or in use.
    fn reserve_anew(
        &self,
        memory: &WgpuMemory,
        request: Request<'_>,
        role: Role,
        turn: Turn,
    ) -> Result<WgpuHandle, Error> {
        let (mut handle, mut passed_over) = (memory.reserve_with(request)?, Vec::new());
        let is_wanted = |handle: &WgpuHandle| {
            let (place, len) = (handle.bind(), handle.alloc_len());
            // In a pool that shares pages, a role cannot have one of its own.
            len == place.resource().size()
                && lock(&self.0).is_wanted_elsewhere(place.page_id(), role, turn)
        };
        while passed_over.len() < MOST_PASSED_OVER && is_wanted(&handle) {
            let Ok(next) = memory.try_reserve(request) else { break };
            passed_over.push(std::mem::replace(&mut handle, next));
        }
        Ok(handle)
    }

    fn take_step(&self) -> Option<Step> {
        let take = |steps: &Steps| {
            let mut steps = steps.borrow_mut();
            steps.retain(|(table, _)| table.strong_count() > 0);
            let at = steps.iter().position(|(table, _)| table.as_ptr() == Arc::as_ptr(&self.0))?;
            Some(steps.swap_remove(at).1)
        };
        STEPS.try_with(take).ok()?
    }

    /// Ends this thread's step. The encoder that ends it keeps the claim.
    pub(super) fn end_step(&self) -> Option<Claim> {
        self.take_step().map(|step| step.claim)
    }
}
