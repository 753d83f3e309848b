//! The ready-made strategies.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::fmt;
use core::str::FromStr;

use super::options::same_word;
use super::{ConfigError, PoolConfiguration};
use crate::storage::{Limits, Sharing};

/// The headroom of a tight preset, which is its ceiling too. Below this, a workload whose shapes
/// vary spends most of its time in the driver, replacing pages.
pub(super) const TIGHT_HEADROOM: f64 = 1.15;
/// The `borrow` of a tight preset: a request reuses a page only if the page is at most this many
/// times the request's size.
const TIGHT_BORROW: f64 = 1.75;

/// A ready-made strategy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Preset {
    /// The leanest strategy that is always correct on the storage: `Virtual` where pages can be
    /// mapped, `Exclusive` on wgpu, otherwise `Sliced`.
    #[default]
    Auto,
    /// Slices one address range, and stitches scattered free pages together by mapping.
    Virtual,
    /// Many allocations a page.
    Sliced,
    /// One allocation a page.
    Exclusive,
    /// Free lists by size class.
    SizeClass,
    /// No reuse.
    Direct,
}

impl Preset {
    /// Every preset.
    pub const ALL: &[Self] =
        &[Self::Auto, Self::Virtual, Self::Sliced, Self::Exclusive, Self::SizeClass, Self::Direct];

    /// The name in configurations and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Virtual => "virtual",
            Self::Sliced => "sliced",
            Self::Exclusive => "exclusive",
            Self::SizeClass => "size-class",
            Self::Direct => "direct",
        }
    }

    /// Whether a storage with these limits can serve the preset.
    pub fn is_supported(self, limits: &Limits) -> bool {
        match self {
            Self::Virtual => limits.granularity.is_some() && limits.sharing != Sharing::Never,
            Self::Sliced => limits.sharing != Sharing::Never,
            _ => true,
        }
    }

    /// Says why a storage with these limits cannot serve the preset, if it cannot.
    pub(super) fn check_supported(self, limits: &Limits) -> Result<(), String> {
        if self.is_supported(limits) {
            return Ok(());
        }
        let lacks =
            if limits.granularity.is_none() && self == Self::Virtual { "map" } else { "share" };
        let instead = Self::Auto.resolve(limits);
        Err(format!(
            "`{self}` needs a storage that can {lacks} pages; this one can serve `{instead}`"
        ))
    }

    /// The preset that `Auto` stands for on a storage with these limits; any other is itself.
    #[must_use]
    pub fn resolve(self, limits: &Limits) -> Self {
        match self {
            Self::Auto if limits.sharing != Sharing::Free => Self::Exclusive,
            Self::Auto if limits.granularity.is_some() => Self::Virtual,
            Self::Auto => Self::Sliced,
            named => named,
        }
    }

    /// Whether the preset keeps little cache beyond the live peak. That suits a storage that cuts
    /// pages from blocks of its own: such a storage already holds more memory than is counted, and
    /// creates small pages without calling the driver.
    pub(super) fn is_tight(self, limits: &Limits) -> bool {
        self == Self::Auto && self.resolve(limits) == Self::Exclusive && limits.block_size.is_some()
    }

    /// The pools that the preset stands for, as a start for a configuration of one's own.
    pub fn pools(self, limits: &Limits) -> Vec<PoolConfiguration> {
        // Small requests get pages of their own, so that they never pin a large one.
        let small = |up_to| PoolConfiguration::sliced().up_to(up_to);
        match self.resolve(limits) {
            Self::Virtual => {
                let granule = limits.granularity.unwrap_or(2 << 20);
                vec![
                    small((granule / 2).max(1)).page_size(granule),
                    PoolConfiguration::virtual_range(),
                ]
            }
            Self::Auto | Self::Sliced => vec![small(1 << 20), PoolConfiguration::sliced()],
            Self::Exclusive if self.is_tight(limits) => {
                vec![PoolConfiguration::exclusive().headroom(TIGHT_HEADROOM).borrow(TIGHT_BORROW)]
            }
            Self::Exclusive => vec![PoolConfiguration::exclusive()],
            Self::SizeClass => vec![PoolConfiguration::size_class()],
            Self::Direct => vec![PoolConfiguration::direct()],
        }
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Preset {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let names = Self::ALL.iter().map(|preset| preset.name());
        let unknown = || {
            ConfigError::new("preset", format_args!("{text:?} is not a preset"))
                .suggest(text, names)
        };
        Self::ALL.iter().copied().find(|preset| same_word(preset.name(), text)).ok_or_else(unknown)
    }
}
