//! Every kind of pool in one type, so that a hit on a built-in pool is no indirect call.

use super::{
    Block, DirectPool, ExclusivePool, Guarded, MemoryPool, SizeClassPool, SlicedPool, VirtualPool,
};

pub(crate) enum AnyPool {
    Sliced(SlicedPool),
    Virtual(VirtualPool),
    Exclusive(ExclusivePool),
    SizeClass(SizeClassPool),
    Direct(DirectPool),
    Custom(Guarded),
}

macro_rules! each {
    ($any:expr, $pool:ident => $call:expr) => {
        match $any {
            AnyPool::Sliced($pool) => $call,
            AnyPool::Virtual($pool) => $call,
            AnyPool::Exclusive($pool) => $call,
            AnyPool::SizeClass($pool) => $call,
            AnyPool::Direct($pool) => $call,
            AnyPool::Custom($pool) => $call,
        }
    };
}

impl AnyPool {
    #[inline(always)]
    pub(crate) fn reserve(&mut self, size: u64) -> Option<Block> {
        each!(self, pool => pool.reserve(size))
    }

    /// Frees a block at time `tick`.
    #[inline(always)]
    pub(crate) fn free(&mut self, block: Block, tick: u64) {
        if let Self::Virtual(pool) = self {
            pool.now = tick;
        }
        each!(self, pool => pool.free(block));
    }

    pub(crate) fn get(&self) -> &dyn MemoryPool {
        each!(self, pool => pool)
    }

    pub(crate) fn get_mut(&mut self) -> &mut dyn MemoryPool {
        each!(self, pool => pool)
    }

    pub(crate) fn as_virtual(&mut self) -> Option<&mut VirtualPool> {
        if let Self::Virtual(pool) = self { Some(pool) } else { None }
    }

    pub(crate) fn as_sliced(&mut self) -> Option<&mut SlicedPool> {
        if let Self::Sliced(pool) = self { Some(pool) } else { None }
    }

    /// Why a custom pool is out of service.
    pub(crate) fn failure(&self) -> Option<&str> {
        if let Self::Custom(pool) = self { pool.failure.as_deref() } else { None }
    }

    pub(crate) fn splits_and_merges(&self) -> (u64, u64) {
        match self {
            Self::Sliced(pool) => pool.splits_and_merges(),
            Self::Virtual(pool) => pool.splits_and_merges(),
            _ => (0, 0),
        }
    }
}
