//! Turns random bytes into a device, a configuration and operations. Zero bytes always give the
//! plainest choice, so shrinking the bytes simplifies the sequence.

use pagewell::config::Period;
use pagewell::pool::Classes;
use pagewell::{Lifetime, MemoryConfiguration, MemoryKind, PoolConfiguration, Preset};

use super::device::Device;
use super::op::{Op, Verb};

pub(crate) const HEADER: usize = 16;
pub(crate) const WORD: usize = 6;

/// The features that a sequence may use, as bits. A sequence that leaves some features out spends
/// more operations on the others, and so tests them more deeply.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mix(pub(super) u8);

impl Mix {
    const STREAMS: u8 = 1;
    const SCOPES: u8 = 2;
    const GRAPHS: u8 = 4;
    const FAULTS: u8 = 8;
    /// Kinds, lifetimes, adopted memory, growable buffers, and other devices and processes.
    const ROUTES: u8 = 16;
    /// Caps, limits, trims, sleep, offloading and the manager's end.
    const UPHEAVAL: u8 = 32;
    /// Every size is a few units, and a multiple of an eighth of one.
    const COARSE: u8 = 64;

    fn has(self, feature: u8) -> bool {
        self.0 & feature == feature
    }

    fn allows(self, verb: Verb) -> bool {
        self.has(match verb {
            Verb::Use | Verb::Retire | Verb::AllowUndeclared | Verb::UseUndeclared => Self::STREAMS,
            Verb::Record | Verb::Submit | Verb::Discard => Self::SCOPES,
            Verb::Capture | Verb::EndCapture | Verb::Replay | Verb::DropGraph => Self::GRAPHS,
            Verb::Fail | Verb::Heal => Self::FAULTS,
            Verb::Adopt | Verb::Growable | Verb::Resize | Verb::Share | Verb::Grant => Self::ROUTES,
            Verb::Cap | Verb::Limit | Verb::Trim | Verb::Close | Verb::Sleep | Verb::Wake => {
                Self::UPHEAVAL
            }
            Verb::Offload | Verb::Restore => Self::UPHEAVAL,
            _ => 0,
        })
    }
}

/// A request size. Most sizes lie at or next to a boundary: that of a size class, a page, the
/// device or an integer type.
fn size(device: &Device, mix: Mix, shape: u8, value: u8) -> u64 {
    let (unit, limits, value) = (device.unit, device.limits, u64::from(value));
    let near = |edge: u64| match shape % 4 {
        0 => edge,
        1 => edge.saturating_add(1),
        2 => edge.saturating_sub(1),
        _ => edge.saturating_sub(limits.alignment),
    };
    match shape / 4 {
        _ if mix.has(Mix::COARSE) => unit / 8 * (value % 40 + 5),
        0..16 => near(unit / 8 * (value % 48 + 1)),
        16..26 => near(unit * (value % 8 + 1)),
        26..36 => near(1 << (value % u64::from(unit.ilog2() + 4))),
        36..44 => value * value,
        44..60 => (value * 256 + u64::from(shape) * 37) * unit / 16_384,
        60 | 61 => value % 4,
        62 => near(limits.capacity.unwrap_or(u64::MAX).min(limits.max_page_size) >> (value % 4)),
        _ => near([u64::MAX, 1 << 63, 1 << 56, 1 << 32, limits.max_page_size][value as usize % 5]),
    }
}

pub(super) fn op(device: &Device, mix: Mix, word: [u8; WORD]) -> Op {
    let [draw, item, shape, value, place, rare] = word;
    let mut left = draw;
    let drawn = Verb::WEIGHTS.iter().find(|(_, weight)| {
        let (rest, within) = left.overflowing_sub(*weight);
        left = rest;
        within
    });
    let plain = if draw % 2 == 0 { Verb::Reserve } else { Verb::Drop };
    // Few operations do anything once the manager is dropped, so `Close` is admitted only half the
    // times that it is drawn.
    let admitted = |verb: &Verb| mix.allows(*verb) && (*verb != Verb::Close || rare >= 128);
    let verb = drawn.map(|(verb, _)| *verb).filter(admitted).unwrap_or(plain);
    let given = |feature: u8, value: u8| if mix.has(feature) { u64::from(value) } else { 0 };
    let op = Op {
        item: item.into(),
        size: size(device, mix, shape, value),
        stream: given(Mix::STREAMS, place % 4),
        align: if rare >= 240 { 1 << (item % 23) } else { 0 },
        kind: given(Mix::ROUTES, u8::from(rare % 8 == 7)),
        persistent: given(Mix::ROUTES, u8::from(rare % 8 == 6)),
        placement: given(Mix::ROUTES, if rare % 8 == 5 { value % 3 } else { 0 }),
        label: u64::from(place / 4 % 8).saturating_sub(5),
        scope: given(Mix::SCOPES, (place / 32).saturating_sub(5)),
        awaits: [0, 0, 0, 0, 1, 1, 2, 3][usize::from(item / 32)],
        ..Op::new(verb)
    };
    match verb {
        Verb::Cap | Verb::Compact if rare >= 128 => Op { size: u64::MAX, ..op },
        Verb::Cap if rare < 16 => Op { size: 0, ..op },
        Verb::Cap => Op { size: op.size.saturating_mul(3), ..op },
        Verb::Limit => Op { size: op.size.saturating_add(device.unit * u64::from(rare / 8)), ..op },
        Verb::Capture => Op { item: [0, 1, 1, 2][usize::from(item % 4)], ..op },
        Verb::Growable => Op { size: op.size.saturating_mul(4), ..op },
        Verb::Record | Verb::Submit | Verb::Discard => Op { scope: u64::from(rare % 2) + 1, ..op },
        Verb::Fail => Op { item: u64::from(item % 12), kind: u64::from(rare % 4), ..op },
        _ => op,
    }
}

pub(super) fn config(device: &Device, bytes: &[u8]) -> MemoryConfiguration {
    let &[choice, caps, first, ref rest @ ..] = bytes else { return MemoryConfiguration::new() };
    let unit = device.unit;
    let (mut config, mut least_limit) = (MemoryConfiguration::new(), 8);
    if device.addresses.is_some() {
        config = config.preset(Preset::Auto);
    } else if choice < 96 {
        let preset = Preset::ALL[usize::from(choice) % Preset::ALL.len()];
        config =
            config.preset(if preset.is_supported(&device.limits) { preset } else { Preset::Auto });
    } else {
        let (small, large) = rest.split_at(rest.len() / 2);
        let up_to = (unit >> (first / 4 % 4 * 2)) + u64::from(first / 16 % 2);
        config = match first % 4 {
            0 => config,
            1 | 2 => config.pool(pool(device, small, Some(up_to))),
            _ if first < 128 => {
                config.pool(pool(device, small, None).lifetime(Lifetime::Persistent))
            }
            _ => config.pool(pool(device, small, None).kind(MemoryKind::new(1))),
        };
        config = config.pool(pool(device, large, None));
        // Rounded up to whole pages, two pools can preallocate just over 16 units.
        if may_preallocate(small) && may_preallocate(large) {
            least_limit = 17;
        }
    }
    if let Some(&spill @ 160..) = rest.last().filter(|_| device.limits.has_host_frames) {
        config = config.spill(unit * u64::from(spill - 159) / 2);
    }
    if caps % 4 == 3 {
        config = config.limit(unit * u64::from(least_limit + caps / 8));
    }
    config = match caps % 8 {
        0 => config.ceiling(1.0),
        4 => config.no_ceiling(),
        _ => config,
    };
    match caps / 4 % 4 {
        2 => config.cleanup(Period::Reserves(u64::from(caps / 16) + 1)),
        3 if caps >= 128 => config.max_cached(unit * u64::from(caps / 16 - 8)),
        _ => config,
    }
}

fn may_preallocate(pool: &[u8]) -> bool {
    pool.get(2).is_some_and(|b| b % 4 == 3)
}

fn pool(device: &Device, bytes: &[u8], up_to: Option<u64>) -> PoolConfiguration {
    let &[kind, a, b, c, ..] = bytes else { return PoolConfiguration::direct() };
    let unit = device.unit;
    let preset = Preset::ALL[usize::from(kind) % Preset::ALL.len()].resolve(&device.limits);
    let preset = if preset.is_supported(&device.limits) { preset } else { Preset::Exclusive };
    let paged = |pool: PoolConfiguration| match a % 4 {
        0 | 1 => pool,
        _ => pool.page_size(unit / 4 * u64::from(a / 16 + 1) + u64::from(a % 2)),
    };
    let borrow = [2.0, 1.0, 1.3, 8.0][usize::from(a % 4)];
    let classes = [Classes::Steps(4), Classes::Exact, Classes::PowerOfTwo, Classes::Steps(7)];
    let mut pool = match preset {
        Preset::Virtual => paged(PoolConfiguration::virtual_range()),
        Preset::Sliced => paged(PoolConfiguration::sliced()),
        Preset::Exclusive => PoolConfiguration::exclusive().borrow(borrow),
        Preset::SizeClass => PoolConfiguration::size_class()
            .borrow(borrow)
            .classes(classes[usize::from(a / 4 % 4)])
            .smallest([0, 1000, unit / 2, unit][usize::from(a / 16 % 4)])
            .largest([u64::MAX, unit, 3 * unit + 1, 4 * unit][usize::from(a / 64)]),
        _ => PoolConfiguration::direct(),
    };
    if let Some(up_to) = up_to {
        pool = pool.up_to(up_to);
    }
    let shares = matches!(preset, Preset::Virtual | Preset::Sliced);
    if may_preallocate(bytes)
        && preset != Preset::Direct
        && (shares || up_to.is_some_and(|size| size < unit))
    {
        pool = pool.preallocate(up_to.unwrap_or(unit) * u64::from(b / 64 + 1));
    }
    if b / 4 % 4 == 3 {
        pool = pool.max_parked(unit * u64::from(b / 32));
    }
    match c % 8 {
        4 => pool.headroom(1.0),
        5 | 6 => pool.headroom(16.0),
        7 => pool.cleanup(Period::Reserves(u64::from(c / 8) + 1)),
        _ => pool,
    }
}
