//! The configurations that the search can reach, and the steps between them.

use pagewell::config::Period;
use pagewell::pool::Classes;
use pagewell::storage::Limits;
use pagewell::{MemoryConfiguration, PoolConfiguration, Preset};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// One pool. `None` leaves a key at its default, and out of the file.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Pool {
    kind: Preset,
    headroom: Option<f64>,
    page_size: Option<u64>,
    borrow: Option<f64>,
    classes: Option<Classes>,
}

impl Pool {
    fn new(kind: Preset) -> Self {
        Self { kind, headroom: None, page_size: None, borrow: None, classes: None }
    }

    fn configuration(self) -> PoolConfiguration {
        let mut pool = PoolConfiguration::custom(self.kind.name());
        pool = self.page_size.into_iter().fold(pool, PoolConfiguration::page_size);
        pool = self.classes.into_iter().fold(pool, PoolConfiguration::classes);
        pool = self.borrow.into_iter().fold(pool, PoolConfiguration::borrow);
        self.headroom.into_iter().fold(pool, PoolConfiguration::headroom)
    }
}

/// A pool for all requests, and perhaps one in front of it for those up to a size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    small: Option<(u64, Pool)>,
    large: Pool,
    cleanup: Option<Period>,
}

impl Candidate {
    pub fn configuration(&self) -> MemoryConfiguration {
        let small = self.small.map(|(up_to, pool)| pool.configuration().up_to(up_to));
        let config =
            self.cleanup.into_iter().fold(Default::default(), MemoryConfiguration::cleanup);
        small
            .into_iter()
            .chain([self.large.configuration()])
            .fold(config, MemoryConfiguration::pool)
    }
}

/// What one step of the search may change.
#[derive(Clone, Copy, Debug)]
pub enum Axis {
    Large(Key),
    Route,
    Small(Key),
    Cleanup,
}

#[derive(Clone, Copy, Debug)]
pub enum Key {
    Headroom,
    /// `page_size` or `borrow`, whichever the pool has.
    Fit,
    Classes,
}

pub const AXES: [Axis; 8] = [
    Axis::Large(Key::Headroom),
    Axis::Large(Key::Fit),
    Axis::Large(Key::Classes),
    Axis::Route,
    Axis::Small(Key::Fit),
    Axis::Small(Key::Classes),
    Axis::Small(Key::Headroom),
    Axis::Cleanup,
];

pub struct Space {
    limits: Limits,
    /// The types of pool that may be used.
    kinds: Vec<Preset>,
    /// Those of them that may take the large requests.
    large_kinds: Vec<Preset>,
}

/// The default, and then each of `values`.
fn settings<T>(values: impl IntoIterator<Item = T>) -> impl Iterator<Item = Option<T>> {
    [None].into_iter().chain(values.into_iter().map(Some))
}

impl Space {
    /// `presets` are those that the search starts from. Pages are shared only if one of them does so.
    pub fn new(limits: Limits, presets: &[Preset]) -> Self {
        let is_used = |kind: &Preset| presets.iter().any(|it| it.resolve(&limits) == *kind);
        let mut kinds: Vec<Preset> = Preset::ALL.iter().copied().filter(is_used).collect();
        kinds.retain(|&preset| preset != Preset::Direct);
        let large_kinds = kinds.clone();
        kinds.retain(|&kind| kind != Preset::Virtual);
        if kinds.is_empty() {
            kinds.push(Preset::Sliced);
        }
        Self { limits, kinds, large_kinds }
    }

    pub fn starts(&self) -> Vec<Candidate> {
        let start = |&kind| {
            let shares = matches!(kind, Preset::Virtual | Preset::Sliced);
            let small = shares.then_some((MIB, Pool::new(Preset::Sliced)));
            Candidate { small, large: Pool::new(kind), cleanup: None }
        };
        self.large_kinds.iter().map(start).collect()
    }

    /// The candidates that differ from `from` along one axis.
    pub fn along(&self, axis: Axis, from: Candidate) -> Vec<Candidate> {
        match (axis, from.small) {
            (Axis::Large(key), _) => (self.vary(key, from.large, None).into_iter())
                .map(|large| Candidate { large, ..from })
                .collect(),
            (Axis::Small(key), Some((up_to, pool))) => {
                (self.vary(key, pool, Some(up_to)).into_iter())
                    .map(|pool| Candidate { small: Some((up_to, pool)), ..from })
                    .collect()
            }
            (Axis::Small(_), None) => Vec::new(),
            (Axis::Route, small) => {
                let pool = |kind| match small {
                    Some((_, pool)) if pool.kind == kind => pool,
                    _ => Pool::new(kind),
                };
                let bounds = [16 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB];
                let routes =
                    self.kinds.iter().flat_map(|&kind| bounds.map(|up_to| (up_to, pool(kind))));
                settings(routes).map(|small| Candidate { small, ..from }).collect()
            }
            (Axis::Cleanup, _) => settings([2048, 8192, 131_072].map(Period::Reserves))
                .map(|cleanup| Candidate { cleanup, ..from })
                .collect(),
        }
    }

    fn vary(&self, key: Key, pool: Pool, up_to: Option<u64>) -> Vec<Pool> {
        match (key, pool.kind) {
            (Key::Headroom, _) => settings([1.0, 1.02, 1.05, 1.08, 1.12, 1.16, 1.2, 1.3, 1.5])
                .map(|headroom| Pool { headroom, ..pool })
                .collect(),
            (Key::Fit, Preset::Virtual | Preset::Sliced) => {
                let first = match (pool.kind, up_to) {
                    (Preset::Virtual, _) => self.limits.granularity.unwrap_or(2 * MIB),
                    (_, Some(up_to)) => up_to,
                    (_, None) => 4 * MIB,
                };
                let sizes = (0..8).map(|doublings| first << doublings);
                settings(sizes.filter(|&size| size <= self.limits.max_page_size))
                    .map(|page_size| Pool { page_size, ..pool })
                    .collect()
            }
            (Key::Fit, _) => settings([1.0, 1.1, 1.25, 1.5, 3.0, 4.0])
                .map(|borrow| Pool { borrow, ..pool })
                .collect(),
            (Key::Classes, Preset::SizeClass) => {
                let steps = [2, 8, 16, 32].map(Classes::Steps);
                settings([Classes::Exact, Classes::PowerOfTwo].into_iter().chain(steps))
                    .map(|classes| Pool { classes, ..pool })
                    .collect()
            }
            (Key::Classes, _) => Vec::new(),
        }
    }
}
