//! The check mode.
//!
//! A checked block is poisoned whole when it is reserved, and its allocation lies between two margins.
//! After the free, it stays *pending* in its lane while it goes through these stages:
//!
//! | stage | where it is listed | what ends the stage |
//! |---|---|---|
//! | in flight | the backlog | the work that may touch it ends, on its own stream too |
//! | finished | `Central::unexamined` | it is poisoned again |
//! | held back | `Watch::held_back` | newer blocks push it out; it is examined whole, and freed |
//!
//! Its margins are also examined soon after it is first held back, in a batch with others.
//!
//! A pool therefore holds only finished memory, which can be poisoned without waiting for a stream.
//!
//! ```text
//! exit     the report at the end of the process
//! leaks    what is left at the end, and what is live when memory runs out
//! reserve  what happens before and after a reserve, and at a free
//! delays   the option that holds streams back
//! examine  moves freed blocks through the stages, and reports faults
//! poisoned which free memory is poison already
//! sites    where a call was made
//! ```

mod delays;
mod examine;
mod exit;
mod leaks;
mod poisoned;
mod reserve;
mod sites;

use alloc::collections::VecDeque;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::io::Write;

use hashbrown::HashMap;

use self::delays::Delays;
use self::examine::Seen;
pub(super) use self::exit::report_at_exit;
use self::poisoned::Poisoned;
pub(super) use self::sites::Site;
use super::backlog::Finished;
use super::shared::Shared;
use crate::check::Finding;
use crate::config::{CheckKey, CheckPlan};
use crate::storage::{ByteRange, ComputeStorage, Inspector, PageId};
use crate::sync::{Arc, LongLock, Ordering, contain};

type Listener = Arc<dyn Fn(&Finding) + Send + Sync>;

/// Where a checked allocation and its margins lie, as offsets in the resource.
#[derive(Clone)]
struct Layout<R> {
    resource: R,
    page: PageId,
    first: u64,
    start: u64,
    /// The end of the allocation, rounded up to the storage's word.
    end: u64,
    last: u64,
}

impl<R: Clone> Layout<R> {
    fn range(&self, from: u64, to: u64) -> ByteRange<R> {
        ByteRange::new(self.resource.clone(), from, to - from)
    }

    fn whole(&self) -> ByteRange<R> {
        self.range(self.first, self.last)
    }

    fn inside(&self) -> Option<ByteRange<R>> {
        (self.start < self.end).then(|| self.range(self.start, self.end))
    }

    /// The margins that have any bytes. An allocation before a guard page may have none behind it.
    fn margins(&self) -> impl Iterator<Item = ByteRange<R>> + use<R> {
        let both = [self.range(self.first, self.start), self.range(self.end, self.last)];
        both.into_iter().filter(|margin| margin.size > 0)
    }
}

/// What is known of one allocation, from its reserve until its block goes back to its pool.
struct Entry<S: ComputeStorage> {
    len: u64,
    lane: u32,
    label: Option<String>,
    made: Arc<Site>,
    freed: Option<Arc<Site>>,
    /// `None` if only its leak can be found.
    layout: Option<Layout<S::Resource>>,
    is_held_back: bool,
    /// Follows the poison that `delays` has queued on the allocation's stream.
    early_poison: Option<Arc<S::Fence>>,
}

struct Watch<S: ComputeStorage> {
    /// By the id of the allocation.
    entries: HashMap<u64, Entry<S>>,
    /// Oldest first.
    held_back: VecDeque<Finished>,
    held_bytes: u64,
    /// The ids of the blocks whose margins have not been examined since their free.
    newly_held: Vec<u64>,
    /// A sleep may have discarded the margins.
    has_lost_margins: bool,
    has_listed_leaks: bool,
    /// Faults that were seen where no callback could run.
    unreported: Vec<Seen>,
    poisoned: Poisoned,
    delays: Delays,
    listener: Option<Listener>,
}

/// The state of the mode.
pub(super) struct Checker<S: ComputeStorage> {
    pub(super) plan: CheckPlan,
    /// It is never held during a call to the storage or to the rest of the manager.
    watch: LongLock<Watch<S>>,
    /// Held while freed memory is examined or poisoned. A checked block is freed only under it.
    turn: LongLock<()>,
    /// The number of new allocations that are being poisoned, which a sleep must wait for.
    poisoning: AtomicUsize,
    /// After a request has lost patience, the next ones wait only past this many unexamined bytes.
    most_unexamined: AtomicU64,
    /// A request has lost patience with that wait, and has said so.
    has_warned: AtomicBool,
    faults: AtomicU64,
}

fn is_on_in_environment() -> Result<bool, String> {
    match std::env::var_os("PAGEWELL_CHECK").unwrap_or_default().to_string_lossy().trim() {
        "" | "0" | "false" => Ok(false),
        "1" | "true" => Ok(true),
        other => Err(format!("PAGEWELL_CHECK must be 1 or 0, not {other:?}")),
    }
}

impl<S: ComputeStorage> Checker<S> {
    /// Returns `None` if the mode is off.
    pub(super) fn new(storage: &S, key: CheckKey) -> Result<Option<Self>, String> {
        let (plan, origin) = match key {
            CheckKey::On(plan) => (plan, ""),
            CheckKey::Unset if is_on_in_environment()? => {
                (CheckPlan::DEFAULT, " (from PAGEWELL_CHECK)")
            }
            CheckKey::Unset | CheckKey::Off => return Ok(None),
        };
        if storage.inspector().is_none() || cfg!(target_family = "wasm") {
            return Err(format!("this device has no check mode{origin}"));
        }
        let watch = Watch {
            entries: HashMap::new(),
            held_back: VecDeque::new(),
            held_bytes: 0,
            newly_held: Vec::new(),
            has_lost_margins: false,
            has_listed_leaks: false,
            unreported: Vec::new(),
            poisoned: Poisoned::default(),
            delays: Delays::new(plan.delay_seed.unwrap_or(0)),
            listener: None,
        };
        Ok(Some(Self {
            plan,
            watch: LongLock::new(watch),
            turn: LongLock::new(()),
            poisoning: AtomicUsize::new(0),
            most_unexamined: AtomicU64::new(0),
            has_warned: AtomicBool::new(false),
            faults: AtomicU64::new(0),
        }))
    }
}

/// The mode, with the manager that it belongs to. Its methods are called with no lock held.
pub(super) struct Checking<'a, S: ComputeStorage> {
    shared: &'a Shared<S>,
    checker: &'a Checker<S>,
    inspector: &'a dyn Inspector<S::Resource, S::Stream>,
}

impl<'a, S: ComputeStorage> Checking<'a, S> {
    pub(super) fn of(shared: &'a Shared<S>) -> Option<Self> {
        let checker = shared.checker.as_ref()?;
        Some(Self { shared, checker, inspector: shared.storage.inspector()? })
    }

    pub(super) fn listen(&self, listener: Listener) {
        let _earlier = self.checker.watch.lock().listener.replace(listener);
    }

    /// Gives findings to the listener or, if there is none, to standard error.
    fn report(&self, findings: Vec<Finding>) {
        for finding in findings {
            let is_fault = finding.offset.is_some();
            self.checker.faults.fetch_add(is_fault.into(), Ordering::Relaxed);
            let listener = self.checker.watch.lock().listener.clone();
            listener.iter().for_each(|listener| _ = contain(|| listener(&finding)));
            let ends = is_fault && self.checker.plan.is_fatal;
            if listener.is_none() || ends {
                let _ = std::io::stderr().write_all(format!("pagewell: {finding}\n").as_bytes());
            }
            if ends {
                std::process::abort();
            }
        }
    }
}
