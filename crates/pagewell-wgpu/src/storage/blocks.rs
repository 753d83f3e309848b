//! wgpu's own blocks: which buffers fit them badly, and how much of them is unused.
//!
//! wgpu cuts buffers from blocks that it takes from the driver. Its allocator report lists those
//! blocks on Vulkan and DX12, but takes time in proportion to the number of buffers.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, OnceLock};

use wgpu::{Buffer, Device};

use crate::lock::lock;

/// The label of every page that is not mappable, unless it has its allocation's label.
pub(super) const PAGE_LABEL: &str = "pagewell page";

/// A buffer fits a block well if the block holds at least this many of it. The end of the block
/// that is left over is then at most about 6% of it.
const BUFFERS_IN_BLOCK: u64 = 16;

/// What one allocator report showed.
#[derive(Clone, Copy, Debug, Default)]
struct Survey {
    /// The size of the largest block that buffers share.
    block: u64,
    /// The bytes of the pages that lie in blocks.
    pages: u64,
    /// The unused bytes of the blocks that hold nothing but pages. Any other block would be held
    /// even without them.
    unused: u64,
}

impl Survey {
    fn of(device: &Device, labels: &HashSet<&str>) -> Option<Self> {
        let (report, mut survey) = (device.generate_allocator_report()?, Self::default());
        for block in &report.blocks {
            let buffers = &report.allocations[block.allocations.clone()];
            let pages = buffers.iter().filter(|buffer| labels.contains(&*buffer.name));
            let bytes: u64 = pages.clone().map(|page| page.size).sum();
            survey.pages += bytes;
            if bytes > 0 && pages.count() == buffers.len() {
                survey.unused += block.size - bytes;
            }
            if buffers.iter().all(|buffer| buffer.size < block.size) {
                survey.block = survey.block.max(block.size);
            }
        }
        Some(survey)
    }
}

#[derive(Debug, Default)]
pub(super) struct Blocks {
    /// The size of a shared block, as of the first time that it was needed.
    size: OnceLock<Option<u64>>,
    /// The latest survey, and the bytes of the buffers created and released since.
    latest: Mutex<(Option<Survey>, u64)>,
    /// The pages that have a label of their own.
    labelled: Mutex<HashMap<Buffer, String>>,
}

impl Blocks {
    fn survey(&self, device: &Device) -> Option<Survey> {
        let labelled = lock(&self.labelled);
        Survey::of(device, &labelled.values().map(String::as_str).chain([PAGE_LABEL]).collect())
    }

    fn size(&self, device: &Device) -> Option<u64> {
        *self.size.get_or_init(|| self.survey(device).map(|survey| survey.block))
    }

    /// Whether wgpu would put a buffer of `size` in a block, and could waste much of that block.
    /// For example, each buffer of just over half a block takes a whole one.
    pub(super) fn fits_badly(&self, device: &Device, size: u64) -> bool {
        self.size(device).is_some_and(|block| block / BUFFERS_IN_BLOCK < size && size < block)
    }

    pub(super) fn note_creation(&self, page: &Buffer, label: Option<&str>) {
        lock(&self.labelled).extend(label.map(|label| (page.clone(), label.into())));
        lock(&self.latest).1 += page.size();
    }

    pub(super) fn note_release(&self, page: &Buffer) {
        lock(&self.labelled).remove(page);
        lock(&self.latest).1 += page.size();
    }

    /// The unused bytes of the blocks that fall to `reserved` bytes of pages, as their share of
    /// the pages of all managers. `outside` is the bytes of the pages that lie in no block. The one block
    /// that is still being filled does not count.
    ///
    /// It surveys again only if the answer may be above `allowed`, or may have changed by half a
    /// block.
    pub(super) fn overhead(
        &self,
        device: &Device,
        reserved: u64,
        outside: u64,
        allowed: u64,
    ) -> u64 {
        let Some(block) = self.size(device) else { return 0 };
        let share = |survey: Survey| {
            let part = reserved as f64 / (survey.pages + outside).max(reserved) as f64;
            ((survey.unused as f64 * part) as u64).saturating_sub(survey.block)
        };
        let (latest, changed) = &mut *lock(&self.latest);
        // Creating or releasing a buffer leaves at most its own size unused, apart from a new block.
        let is_known = latest.is_some_and(|survey| {
            survey.unused + *changed <= allowed || *changed < block / 2 && share(survey) <= allowed
        });
        if !is_known {
            *latest = self.survey(device);
            *changed = 0;
        }
        latest.map_or(0, share)
    }
}
