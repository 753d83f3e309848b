//! A configuration once it has been checked against a storage.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::time::Duration;

use super::options::whole;
use super::preset::TIGHT_HEADROOM;
use super::strategy::Strategy;
use super::value::Value;
use super::{CheckKey, ConfigError, Period, PoolOptions, Preset, Registry};
use crate::request::Lifetime;
use crate::storage::MemoryKind;

const MAX_POOLS: usize = 64;
/// The default ceiling. The aim is to stay within 1.5 times the live peak, and the difference is a
/// margin for pages that live allocations pin, which no eviction can release.
const CEILING: f64 = 1.45;

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) limit: Option<u64>,
    pub(crate) max_cached: Option<u64>,
    /// The most host memory that requests may get. Zero turns that off.
    pub(crate) spill: u64,
    pub(crate) record: Option<String>,
    pub(crate) check: CheckKey,
    /// The period of idle cleanup, if that is on.
    pub(crate) idle: Option<Duration>,
    pub(crate) pools: Vec<PoolPlan>,
}

#[derive(Debug)]
pub(crate) struct PoolPlan {
    pub(crate) strategy: Strategy,
    pub(crate) up_to: u64,
    pub(crate) kind: Option<MemoryKind>,
    pub(crate) lifetime: Option<Lifetime>,
    pub(crate) max_parked: Option<u64>,
    pub(crate) preallocate: u64,
    pub(crate) period: Period,
    /// Its own table says `"never"`, which keeps idle cleanup away too.
    #[cfg_attr(not(feature = "std"), expect(dead_code))]
    pub(crate) is_never_swept: bool,
    pub(crate) headroom: Option<f64>,
    /// Infinite if there is none.
    pub(crate) ceiling: f64,
    /// The ceiling is a multiple of the sum of the streams' own peaks, and not of their common peak.
    pub(crate) ceiling_is_per_stream: bool,
    /// Whether the preset `auto` chose this pool.
    pub(crate) is_auto: bool,
    /// Whether a miss may make a stream or the host wait, in order to hold less memory. If not, a
    /// miss waits only once memory has been refused, and the ceiling bounds only the spare memory
    /// that the pool keeps.
    pub(crate) waits_to_save_memory: bool,
    /// Each of its pages is a mapped frame, where the storage can map.
    pub(crate) maps_pages: bool,
}

impl Plan {
    /// With no `registry`, pools of unknown types pass unchecked: they may be registered later.
    pub(super) fn read(
        top: &PoolOptions<'_>,
        registry: Option<&Registry>,
        default_idle: Option<Duration>,
    ) -> Result<Self, ConfigError> {
        let limits = top.limits();
        let (limit, max_cached) = (amount(top, "limit")?, amount(top, "max_cached")?);
        let spill = top.size("spill")?.unwrap_or(0);
        if spill > 0 && !limits.can_spill() {
            return Err(top.error("spill", "this device cannot map host memory beside its own"));
        }
        let record = top.text("record")?.map(str::to_string);
        let check = CheckKey::read(top)?;
        let (period, idle) = Period::read_table(top, |table| {
            Ok((Period::read_every(table)?.unwrap_or_default(), Period::read_idle(table)?))
        })?;
        let idle = match idle {
            Some(Period::Time(idle)) => Some(idle),
            Some(_) => None,
            None => default_idle.filter(|_| period != Period::Never),
        };
        let ceiling = ceiling(top)?;
        let preset: Option<Preset> = top.text("preset")?.map(str::parse).transpose()?;
        let listed =
            top.typed("pool", "a list of tables, each written [[pool]]", |value| match value {
                Value::List(pools) => Some(pools),
                _ => None,
            })?;
        top.finish()?;
        let tight = listed.is_none() && preset.unwrap_or_default().is_tight(limits);
        let has_own_ceiling = ceiling.is_some_and(f64::is_finite);
        let ceiling = ceiling.unwrap_or(if tight { TIGHT_HEADROOM } else { CEILING });

        let registry = registry.filter(|_| listed.is_some());
        let of_preset: Vec<Value>;
        let tables = match (preset, listed) {
            (Some(_), Some(_)) => {
                return Err(top.error("preset", "give either a preset or pools, not both"));
            }
            (None, Some(pools)) => pools,
            (preset, None) => {
                let preset = preset.unwrap_or_default();
                preset.check_supported(limits).map_err(|cause| top.error("preset", cause))?;
                of_preset =
                    preset.pools(limits).into_iter().map(|pool| Value::Table(pool.0)).collect();
                &of_preset
            }
        };
        if !(1..=MAX_POOLS).contains(&tables.len()) {
            return Err(
                top.error("pool", format_args!("there must be from 1 to {MAX_POOLS} pools"))
            );
        }
        let mut pools = Vec::new();
        for (at, table) in tables.iter().enumerate() {
            let options = top.nested(&format!("pool[{at}]"), table)?;
            let kind = kind(&options, registry.is_none().then_some(at))?;
            let pool = PoolPlan::read(&options, kind, (period, ceiling), registry)?;
            // The preset's own headroom gives way to a lower ceiling; only the user's raises that.
            let headroom = pool.headroom.map(|headroom| headroom.min(ceiling));
            let pool = if tight { PoolPlan { headroom, ceiling, ..pool } } else { pool };
            let chosen = listed.is_none().then(|| preset.unwrap_or_default());
            let is_auto = chosen == Some(Preset::Auto);
            let maps_pages = chosen.is_some_and(|preset| preset.resolve(limits) == Preset::Virtual);
            let grows_freely = maps_pages
                || is_auto && limits.release_blocks
                || matches!(pool.strategy, Strategy::Virtual { .. });
            let waits_to_save_memory = has_own_ceiling || !grows_freely && ceiling.is_finite();
            pools.push(PoolPlan {
                ceiling_is_per_stream: !has_own_ceiling && (is_auto || grows_freely),
                is_auto,
                waits_to_save_memory,
                maps_pages,
                ..pool
            });
        }
        check_routes(&pools)?;
        for pool in &mut pools {
            pool.kind = pool.kind.map(|kind| limits.kind_names.simplest(kind));
        }
        Ok(Self { limit, max_cached, spill, record, check, idle, pools })
    }
}

impl PoolPlan {
    fn read(
        options: &PoolOptions<'_>,
        kind: Option<MemoryKind>,
        (period, ceiling): (Period, f64),
        registry: Option<&Registry>,
    ) -> Result<Self, ConfigError> {
        let up_to = options.size("up_to")?.unwrap_or(u64::MAX);
        let lifetimes =
            [Lifetime::Transient, Lifetime::Persistent].map(|lifetime| (lifetime.name(), lifetime));
        let headroom = options.factor("headroom")?;
        let own_period = Period::read_table(options, Period::read_every)?;
        let plan = Self {
            up_to,
            kind,
            lifetime: options.word("lifetime", &lifetimes)?,
            max_parked: amount(options, "max_parked")?,
            preallocate: amount(options, "preallocate")?.unwrap_or(0),
            period: own_period.unwrap_or(period),
            is_never_swept: own_period == Some(Period::Never),
            headroom,
            ceiling: ceiling.max(headroom.unwrap_or(1.0)),
            ceiling_is_per_stream: false,
            is_auto: false,
            waits_to_save_memory: true,
            maps_pages: false,
            strategy: Strategy::read(options, registry)?,
        };
        if plan.preallocate > 0 {
            plan.strategy
                .check_preallocation(up_to)
                .map_err(|cause| options.error("preallocate", cause))?;
        }
        Ok(plan)
    }

    pub(crate) fn serves(&self, kind: MemoryKind, lifetime: Lifetime) -> bool {
        self.kind.is_none_or(|mine| mine == kind)
            && self.lifetime.is_none_or(|mine| mine == lifetime)
    }
}

/// Checks that every request is routed to some pool, and that every pool can receive a request.
fn check_routes(pools: &[PoolPlan]) -> Result<(), ConfigError> {
    let covers = |wide: &PoolPlan, narrow: &PoolPlan| {
        (wide.kind.is_none() || wide.kind == narrow.kind)
            && (wide.lifetime.is_none() || wide.lifetime == narrow.lifetime)
    };
    for (at, pool) in pools.iter().enumerate() {
        if let Some(earlier) = pools[..at]
            .iter()
            .position(|earlier| covers(earlier, pool) && earlier.up_to >= pool.up_to)
        {
            let cause = format!(
                "no request reaches this pool, because pool[{earlier}] takes them all; list pools from small to large"
            );
            return Err(ConfigError::new(format!("pool[{at}].up_to"), cause));
        }
    }
    for lifetime in [Lifetime::Transient, Lifetime::Persistent] {
        let general = |(_, pool): &(usize, &PoolPlan)| {
            pool.kind.is_none() && pool.serves(MemoryKind::DEFAULT, lifetime)
        };
        match pools.iter().enumerate().filter(general).max_by_key(|(_, pool)| pool.up_to) {
            Some((_, pool)) if pool.up_to == u64::MAX => {}
            Some((at, pool)) => {
                let cause = format!(
                    "no pool serves requests above {} bytes; end with a pool that has no `up_to`",
                    pool.up_to
                );
                return Err(ConfigError::new(format!("pool[{at}].up_to"), cause));
            }
            None => {
                return Err(ConfigError::new(
                    "pool",
                    "no pool serves the other kinds or lifetimes; end with a pool that names neither",
                ));
            }
        }
    }
    Ok(())
}

/// Reads a pool's kind, as a number or by the storage's names. While there is no storage to know
/// the names, `unchecked` is the pool's index, and a named kind counts as unlike every other.
fn kind(
    options: &PoolOptions<'_>,
    unchecked: Option<usize>,
) -> Result<Option<MemoryKind>, ConfigError> {
    let Some(Value::Text(text)) = options.get("kind") else {
        let number = |value| whole(value)?.try_into().ok().map(MemoryKind::new);
        return options.typed("kind", "the name or the number of a memory kind", number);
    };
    if let Some(at) = unchecked {
        return Ok(Some(MemoryKind::new(u32::MAX - at as u32)));
    }
    let names = options.limits().kind_names;
    names.parse(text).map(Some).map_err(|word| match names.all().next() {
        Some(_) => options
            .error("kind", format_args!("{word:?} is not a kind of memory on this device"))
            .suggest(word, names.all()),
        None => options.error("kind", "this device has no names for its kinds; give a number"),
    })
}

fn ceiling(top: &PoolOptions<'_>) -> Result<Option<f64>, ConfigError> {
    match top.get("ceiling") {
        Some(Value::Text(text)) if text.trim().starts_with(char::is_alphabetic) => {
            top.word("ceiling", &[("none", f64::INFINITY)])
        }
        _ => top.factor("ceiling"),
    }
}

/// Reads a size, or a percentage of the device.
fn amount(options: &PoolOptions<'_>, key: &str) -> Result<Option<u64>, ConfigError> {
    let Some(percent) =
        options.text(key).ok().flatten().and_then(|text| text.trim().strip_suffix('%'))
    else {
        return options.size(key);
    };
    let percent =
        percent.trim().parse::<f64>().ok().filter(|percent| (0.0..=100.0).contains(percent));
    let percent =
        percent.ok_or_else(|| options.error(key, "a percentage must be from 0% to 100%"))?;
    let unknown =
        || options.error(key, "a percentage needs a storage that states its capacity; give a size");
    let capacity = options.limits().capacity.or(options.limits().nominal_capacity);
    Ok(Some((capacity.ok_or_else(unknown)? as f64 * percent / 100.0) as u64))
}
