//! How far the work of one stream, or of the whole device, has got. A fence is recorded only when somebody needs to know.

use alloc::collections::VecDeque;

use crate::storage::{ComputeStorage, StorageError};
use crate::sync::Arc;

/// The most outstanding fences that a timeline keeps. At this bound, every other fence of the older
/// half is dropped. That is safe, because a later fence covers all that an earlier one does.
const MAX_FENCES: usize = 64;

/// Whose work a timeline's fences cover.
enum Source<S: ComputeStorage> {
    Stream(Arc<S::Stream>),
    RetiredStream,
    Device,
}

pub(super) struct Timeline<S: ComputeStorage> {
    source: Source<S>,
    /// All work up to this tick is done.
    done: u64,
    /// The latest tick that the lane is known to have reached. A fence that is recorded now covers
    /// it.
    latest: u64,
    /// Outstanding fences with the ticks that they cover, oldest first.
    fences: VecDeque<(u64, Arc<S::Fence>)>,
}

impl<S: ComputeStorage> Timeline<S> {
    /// A timeline for a new stream, on which every tick up to `tick` counts as done.
    pub(super) fn new(stream: S::Stream, tick: u64) -> Self {
        let source = Source::Stream(Arc::new(stream));
        Self { source, done: tick, latest: tick, fences: VecDeque::new() }
    }

    /// A timeline with the same ticks, whose fences cover the whole device.
    pub(super) fn for_device(&self) -> Self {
        Self {
            source: Source::Device,
            done: self.done,
            latest: self.latest,
            fences: VecDeque::new(),
        }
    }

    pub(super) fn stream(&self) -> Option<&Arc<S::Stream>> {
        if let Source::Stream(stream) = &self.source { Some(stream) } else { None }
    }

    pub(super) fn done(&self) -> u64 {
        self.done
    }

    pub(super) fn latest(&self) -> u64 {
        self.latest
    }

    /// Records the stream's last fence. The stream gets no more work, so this fence also covers
    /// every future free.
    pub(super) fn retire(&mut self, storage: &S) -> Result<(), StorageError> {
        if let Source::Stream(stream) = &self.source {
            self.fences.push_back((u64::MAX, Arc::new(storage.record_fence(stream)?)));
            self.source = Source::RetiredStream;
        }
        Ok(())
    }

    pub(super) fn observe(&mut self, tick: u64) {
        self.latest = self.latest.max(tick);
    }

    pub(super) fn is_done(&self, tick: u64) -> bool {
        tick <= self.done
    }

    fn covering(&self, tick: u64) -> Option<&(u64, Arc<S::Fence>)> {
        self.fences.get(self.fences.partition_point(|(covered, _)| *covered < tick))
    }

    /// Returns the earliest fence that covers `tick`, with the latest tick that the fence is known
    /// to cover. It records a new fence if there is none.
    pub(super) fn fence_for(
        &mut self,
        storage: &S,
        tick: u64,
    ) -> Result<(u64, Arc<S::Fence>), StorageError> {
        self.observe(tick);
        if let Some((covered, fence)) = self.covering(tick) {
            return Ok((self.latest.min(*covered), fence.clone()));
        }
        if self.fences.len() >= MAX_FENCES {
            let mut at = 0;
            self.fences.retain(|_| {
                at += 1;
                at > MAX_FENCES / 2 || at % 2 == 0
            });
        }
        let fence = match &self.source {
            Source::Stream(stream) => storage.record_fence(stream),
            Source::RetiredStream => Err(StorageError::Unsupported("fences on a retired stream")),
            Source::Device => storage.record_device_fence(),
        };
        if matches!(fence, Err(StorageError::DeviceLost(_))) {
            self.reach(self.latest);
        }
        let fence = Arc::new(fence?);
        self.fences.push_back((self.latest, fence.clone()));
        Ok((self.latest, fence))
    }

    /// Polls the outstanding fences, and says whether the work up to `tick` is done.
    pub(super) fn poll(&mut self, storage: &S, tick: u64) -> bool {
        while let Some((covered, fence)) = self.fences.front().filter(|_| self.done < tick) {
            // A lost device runs nothing more.
            if !matches!(storage.poll_fence(fence), Ok(true) | Err(StorageError::DeviceLost(_))) {
                break;
            }
            self.reach(*covered);
        }
        self.is_done(tick)
    }

    /// Notes that the work up to `tick` is done.
    pub(super) fn reach(&mut self, tick: u64) {
        self.done = self.done.max(tick);
        while self.fences.front().is_some_and(|(covered, _)| *covered <= self.done) {
            self.fences.pop_front();
        }
    }

    #[cfg(test)]
    pub(super) fn outstanding(&self) -> usize {
        self.fences.len()
    }
}
