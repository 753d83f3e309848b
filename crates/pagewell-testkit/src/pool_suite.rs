//! What every `MemoryPool` must do.

use std::sync::{Arc, Mutex};

use pagewell::config::{ConfigError, Period, PoolOptions};
use pagewell::storage::SimStorage;
use pagewell::{MemoryConfiguration, MemoryManagement, MemoryPool, PoolConfiguration};

use crate::bytes::mix;
use crate::failure::{Checked, Failure, ensure};
use crate::faulty::FaultyStorage;
use crate::reach::Reach;
use crate::search::Search;

/// Enough requests of a mebibyte to use up a page of a gibibyte.
const REPEATS: u32 = 1100;

/// The conformance suite for a [`MemoryPool`], which it tests under a manager.
///
/// It runs a [`Search`] with the shadow model, and then checks that free bytes are never lost.
///
/// ```
/// use pagewell::pool::{Block, MemoryPool, Need, Page};
/// use pagewell_testkit::PoolSuite;
///
/// #[derive(Default)]
/// struct FirstFit(Vec<Page>);
///
/// impl MemoryPool for FirstFit {
///     // ...
/// #   fn reserve(&mut self, size: u64) -> Option<Block> {
/// #       let page = self.0.remove(self.0.iter().position(|page| page.size >= size)?);
/// #       Some(Block::new(page.key, 0, page.size))
/// #   }
/// #   fn need(&self, size: u64) -> Need { Need::page(size) }
/// #   fn free(&mut self, block: Block) { self.0.push(Page::new(block.page, block.size)) }
/// #   fn add_page(&mut self, page: Page) { self.0.push(page) }
/// #   fn remove_page(&mut self, page: Page) { self.0.retain(|free| free.key != page.key) }
/// }
///
/// PoolSuite::new(|_options| Ok(FirstFit::default())).run()?;
/// # Ok::<(), pagewell_testkit::Failure>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolSuite {
    config: MemoryConfiguration,
    search: Search,
}

impl PoolSuite {
    /// The suite for a custom pool. `make` is the factory that you would give to
    /// [`register`](MemoryConfiguration::register). If your pool puts several allocations in a
    /// page, `make` should return an error when the limits forbid sharing pages.
    pub fn new<P: MemoryPool>(
        make: impl Fn(&PoolOptions<'_>) -> Result<P, ConfigError> + Send + Sync + 'static,
    ) -> Self {
        let config = MemoryConfiguration::new().register("tested", make);
        Self::from_config(config.pool(PoolConfiguration::custom("tested")))
    }

    /// The suite for the pools of a configuration or preset.
    pub fn from_config(config: impl Into<MemoryConfiguration>) -> Self {
        let config = config.into();
        Self { search: Search::new().config(config.clone()), config }
    }

    /// See [`Search::sequences`].
    pub fn sequences(self, sequences: u32) -> Self {
        Self { search: self.search.sequences(sequences), ..self }
    }

    /// Runs the checks, up to the first that fails.
    pub fn run(&self) -> Result<Reach, Failure> {
        let reach = self.search.run()?;
        for size in [4096, 48 << 10, 1 << 20, 8 << 20] {
            (0..3).try_for_each(|order| self.page_serves_again(size, order))?;
            self.free_pages_are_reused(size)?;
        }
        Ok(reach)
    }

    /// Checks that a request which is made and dropped over and over never needs a new page while
    /// an old one is cached. This catches a pool that works through each page once.
    fn free_pages_are_reused(&self, size: u64) -> Checked {
        let storage = FaultyStorage::new(SimStorage::new());
        let config = self.config.clone().cleanup(Period::Never);
        let memory = MemoryManagement::new(storage.clone(), config)?;
        for _ in 0..REPEATS {
            let (before, cached) = (storage.state().creations, memory.totals().bytes_cached);
            drop(memory.reserve(size)?);
            ensure!(
                cached < size || storage.state().creations == before,
                "a request for {size} bytes needed a new page, although the page of an equal \
                 request was wholly free: freed bytes are not reused"
            );
        }
        Ok(())
    }

    /// Checks that a page which was split and then wholly freed can again serve the request that it
    /// was made for. This catches a pool that loses a block or misses a merge, which no check for
    /// overlaps would.
    fn page_serves_again(&self, size: u64, order: u64) -> Checked {
        let storage = FaultyStorage::new(SimStorage::new());
        let config = self.config.clone().cleanup(Period::Never);
        let memory = MemoryManagement::new(storage.clone(), config)?;
        let released = Arc::new(Mutex::new(Vec::new()));
        let observer = released.clone();
        memory.on_release(move |page| observer.lock().expect("nothing panics under it").push(page));

        let page = memory.reserve(size)?.bind().page_id();
        let parts: Result<Vec<_>, _> = (0..4).map(|_| memory.reserve(size / 4)).collect();
        let mut parts = parts?;
        match order {
            0 => {}
            1 => parts.reverse(),
            _ => parts.sort_by_key(|part| mix(part.id())),
        }
        drop(parts);

        let kept = !released.lock().expect("nothing panics under it").contains(&page);
        let (before, cached) = (storage.state().creations, memory.usage().total.bytes_cached);
        let _again = memory.reserve(size)?;
        ensure!(
            !kept || cached < size || storage.state().creations == before,
            "a wholly free page no longer serves the {size} bytes that it was made for: \
             a block or a merge was lost"
        );
        Ok(())
    }
}
