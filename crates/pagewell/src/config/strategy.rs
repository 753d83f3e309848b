//! The types of pool: their keys, their defaults, and how an instance is made.

use alloc::format;
use alloc::string::{String, ToString};
use core::fmt;

use super::options::{same_word, whole};
use super::value::{Table, Value};
use super::{ConfigError, Factory, PoolOptions, Preset, Registry};
use crate::pool::{
    AnyPool, Classes, DirectPool, ExclusivePool, Guarded, SizeClassPool, SlicedPool,
};
use crate::storage::{Limits, Sharing};
use crate::sync::contain;

const BUILT_IN: [Preset; 5] =
    [Preset::Virtual, Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct];
/// The page that small requests share, unless the device's granularity says otherwise.
const SHARED_PAGE: u64 = 2 << 20;
const BORROW: f64 = 2.0;

#[derive(Clone, Debug)]
pub(crate) enum Strategy {
    Virtual { page_size: Option<u64> },
    Sliced { page_size: Option<u64> },
    Exclusive { borrow: f64 },
    SizeClass { classes: Classes, smallest: u64, largest: u64, borrow: f64 },
    Direct,
    Custom(Custom),
}

#[derive(Clone)]
pub(crate) struct Custom {
    name: String,
    table: Table,
    factory: Option<Factory>,
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl Strategy {
    /// Reads `type` and the keys of that type, after the keys that all pools have.
    pub(super) fn read(
        options: &PoolOptions<'_>,
        registry: Option<&Registry>,
    ) -> Result<Self, ConfigError> {
        let Some(name) = options.text("type")? else {
            let stray =
                options.finish().err().filter(|error| error.suggestion.as_deref() == Some("type"));
            return Err(stray.unwrap_or_else(|| {
                options.error("type", "a pool needs a type, such as \"sliced\"")
            }));
        };
        let registered = registry.into_iter().flatten().any(|(known, _)| known == name);
        let built_in = BUILT_IN.iter().find(|preset| same_word(preset.name(), name));
        let Some(&built_in) = built_in.filter(|_| !registered) else {
            return Self::read_custom(name, options, registry);
        };
        built_in.check_supported(options.limits()).map_err(|cause| options.error("type", cause))?;
        let page_size = || match options.size("page_size")? {
            Some(0) => Err(options.error("page_size", "a page cannot be empty")),
            size => Ok(size),
        };
        let borrow = || options.factor("borrow").map(|factor| factor.unwrap_or(BORROW));
        let strategy = match built_in {
            Preset::Virtual => Self::Virtual { page_size: page_size()? },
            Preset::Sliced => Self::Sliced { page_size: page_size()? },
            Preset::Exclusive => Self::Exclusive { borrow: borrow()? },
            Preset::SizeClass => {
                let smallest = options.size("smallest")?.unwrap_or(0);
                let largest = options.size("largest")?.unwrap_or(u64::MAX);
                if smallest > largest {
                    return Err(
                        options.error("smallest", "the smallest class is above the largest")
                    );
                }
                Self::SizeClass {
                    classes: read_classes(options)?,
                    smallest,
                    largest,
                    borrow: borrow()?,
                }
            }
            _ => Self::Direct,
        };
        options.finish().map(|()| strategy)
    }

    fn read_custom(
        name: &str,
        options: &PoolOptions<'_>,
        registry: Option<&Registry>,
    ) -> Result<Self, ConfigError> {
        let mut custom =
            Custom { name: name.to_string(), table: options.table().clone(), factory: None };
        if let Some(registry) = registry {
            let Some((_, factory)) = registry.iter().find(|(known, _)| known == name) else {
                let known = BUILT_IN
                    .iter()
                    .map(|preset| preset.name())
                    .chain(registry.iter().map(|(name, _)| &**name));
                return Err(options
                    .error("type", format_args!("{name:?} is not a type of pool"))
                    .suggest(name, known));
            };
            custom.factory = Some(factory.clone());
            custom.build(options)?;
            options.finish()?;
        }
        Ok(Self::Custom(custom))
    }

    pub(super) fn check_preallocation(&self, up_to: u64) -> Result<(), &'static str> {
        match self {
            Self::Direct => Err("a direct pool keeps no pages"),
            Self::SizeClass { largest, .. } if up_to > *largest => {
                Err("pages of `up_to` bytes would be above the largest class")
            }
            Self::Exclusive { .. } | Self::SizeClass { .. } if up_to == u64::MAX => {
                Err("this pool is preallocated in pages of `up_to` bytes, so it needs `up_to`")
            }
            _ => Ok(()),
        }
    }

    /// The nearest strategy that a kind of memory with these limits can serve.
    pub(crate) fn adapt(&self, limits: &Limits) -> Self {
        match self {
            Self::Custom(_) if !limits.custom_pools => {
                Self::Sliced { page_size: None }.adapt(limits)
            }
            Self::Virtual { .. } | Self::Sliced { .. } if limits.sharing == Sharing::Never => {
                Self::Exclusive { borrow: BORROW }
            }
            Self::Virtual { .. } if limits.granularity.is_none() => {
                Self::Sliced { page_size: None }
            }
            _ => self.clone(),
        }
    }

    /// Whether the pool keeps memory for reuse.
    pub(crate) fn caches(&self) -> bool {
        !matches!(self, Self::Direct)
    }

    /// Whether making an instance calls the user's factory.
    pub(crate) fn runs_callers_code(&self) -> bool {
        matches!(self, Self::Custom(_))
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Virtual { .. } => Preset::Virtual.name(),
            Self::Sliced { .. } => Preset::Sliced.name(),
            Self::Exclusive { .. } => Preset::Exclusive.name(),
            Self::SizeClass { .. } => Preset::SizeClass.name(),
            Self::Direct => Preset::Direct.name(),
            Self::Custom(custom) => &custom.name,
        }
    }

    /// How far past the live peak the pool may grow the footprint before free pages go back. A pool
    /// that fits requests less closely needs more headroom, or it would keep releasing pages only
    /// to create them again.
    pub(crate) fn headroom(&self) -> f64 {
        match self {
            Self::Virtual { .. } => 1.0,
            Self::Sliced { .. } | Self::Direct => 1.1,
            Self::Exclusive { .. } => 1.3,
            Self::SizeClass { .. } | Self::Custom(_) => 1.45,
        }
    }

    /// The size of the pages that `bytes` are preallocated in.
    pub(crate) fn preallocated_page(&self, bytes: u64, up_to: u64) -> u64 {
        match self {
            Self::Sliced { page_size } => page_size.unwrap_or(bytes),
            _ => up_to.min(bytes),
        }
    }

    /// An instance of a pool of pages, for requests of at most `up_to` bytes.
    pub(crate) fn build(&self, limits: &Limits, up_to: u64) -> Result<AnyPool, ConfigError> {
        let unit = limits.alignment;
        let fit = |size: u64| {
            size.clamp(1, limits.max_page_size.min(1 << 62) / unit * unit).next_multiple_of(unit)
        };
        Ok(match *self {
            Self::Virtual { .. } => {
                unreachable!("all lanes share one range, which its backing makes")
            }
            Self::Sliced { page_size } => {
                let shared = page_size.or(limits.granularity).unwrap_or(SHARED_PAGE);
                // If the storage cuts pages from blocks of its own, a small page would leave gaps
                // in those blocks. So such requests are sliced here instead, from pages of at least
                // twice the request's size.
                AnyPool::Sliced(match limits.block_size.filter(|_| page_size.is_none()) {
                    Some(block) if up_to > block => {
                        SlicedPool::scaling(fit(block.saturating_mul(2)))
                    }
                    Some(_) => SlicedPool::new(fit(up_to.saturating_mul(2).max(shared)), false),
                    None => SlicedPool::new(fit(shared), page_size.is_some()),
                })
            }
            Self::Exclusive { borrow } => AnyPool::Exclusive(ExclusivePool::new(borrow)),
            Self::SizeClass { classes, smallest, largest, borrow } => AnyPool::SizeClass(
                SizeClassPool::new(classes, fit(smallest), fit(largest), borrow, unit),
            ),
            Self::Direct => AnyPool::Direct(DirectPool::default()),
            Self::Custom(ref custom) => custom.build(&PoolOptions::new(
                format!("{}.", custom.name),
                &custom.table,
                *limits,
            ))?,
        })
    }
}

impl Custom {
    fn build(&self, options: &PoolOptions<'_>) -> Result<AnyPool, ConfigError> {
        let made = self.factory.as_ref().and_then(|factory| contain(|| factory(options)));
        let pool = made
            .ok_or_else(|| options.error("type", "the function that makes this pool panicked"))??;
        let limits = options.limits();
        Ok(AnyPool::Custom(Guarded::new(pool, limits.alignment, limits.sharing == Sharing::Never)))
    }
}

fn read_classes(options: &PoolOptions<'_>) -> Result<Classes, ConfigError> {
    let classes = if let Some(Value::Text(_)) = options.get("classes") {
        options
            .word("classes", &[("exact", Classes::Exact), ("power-of-two", Classes::PowerOfTwo)])?
    } else {
        let steps = |value| {
            whole(value)
                .filter(|steps| (1..=32).contains(steps))
                .map(|steps| Classes::Steps(steps as u32))
        };
        options.typed(
            "classes",
            "\"exact\", \"power-of-two\" or from 1 to 32 steps a doubling",
            steps,
        )?
    };
    Ok(classes.unwrap_or(Classes::Steps(4)))
}
