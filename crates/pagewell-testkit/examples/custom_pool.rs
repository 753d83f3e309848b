//! Defines a pool outside the core, and names it in a configuration.
//!
//! The pool only places. The budget, reclaim, cleanup, stream safety and statistics come from the
//! manager.

use std::collections::BTreeMap;

use pagewell::config::{ConfigError, PoolOptions};
use pagewell::pool::{Block, MemoryPool, Need, Page};
use pagewell::storage::{HostStorage, Sharing};
use pagewell::{MemoryConfiguration, MemoryManagement};

const CONFIG: &str = r#"
limit = "64MiB"

[[pool]]
type = "bump"
up_to = "256KiB"
chunk = "1MiB"

[[pool]]
type = "sliced"
"#;

/// Hands out each page from front to back, and starts again once all of the page is free. It suits
/// scratch memory that dies together.
#[derive(Debug)]
pub struct BumpPool {
    chunk: u64,
    pages: BTreeMap<u32, Cursor>,
}

#[derive(Debug)]
struct Cursor {
    size: u64,
    used: u64,
    blocks: u64,
}

impl BumpPool {
    /// Reads the pool's one key, `chunk`: the size of its pages.
    pub fn new(options: &PoolOptions<'_>) -> Result<Self, ConfigError> {
        if options.limits().sharing == Sharing::Never {
            return Err(options.error("type", "a bump pool needs pages that can be shared"));
        }
        Ok(Self { chunk: options.size("chunk")?.unwrap_or(4 << 20), pages: BTreeMap::new() })
    }
}

impl MemoryPool for BumpPool {
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let (&key, page) = self.pages.iter_mut().find(|(_, page)| size <= page.size - page.used)?;
        let block = Block::new(key, page.used, size);
        page.used += size;
        page.blocks += 1;
        Some(block)
    }

    fn need(&self, size: u64) -> Need {
        Need::page(size.max(self.chunk))
    }

    fn free(&mut self, block: Block) {
        let page = self.pages.get_mut(&block.page).expect("the block came from this pool");
        page.blocks -= 1;
        if page.blocks == 0 {
            page.used = 0;
        }
    }

    fn add_page(&mut self, page: Page) {
        self.pages.insert(page.key, Cursor { size: page.size, used: 0, blocks: 0 });
    }

    fn remove_page(&mut self, page: Page) {
        self.pages.remove(&page.key);
    }
}

/// Runs a few steps, and prints where the bytes are.
pub fn main() -> Result<(), pagewell::Error> {
    let config = MemoryConfiguration::from_toml(CONFIG)?.register("bump", BumpPool::new);
    let memory = MemoryManagement::new(HostStorage::new(), config)?;
    let _weights = memory.reserve(8 << 20)?;
    for _step in 0..10 {
        let scratch: Result<Vec<_>, _> = (1..=20).map(|row| memory.reserve(row * 4096)).collect();
        drop(scratch?);
    }
    println!("{}", memory.usage());
    Ok(())
}
