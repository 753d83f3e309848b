//! Creates and releases the host memory that frames spill or move to.

use alloc::vec::Vec;

use crate::backing::device::{Device, Refusal};
use crate::backing::mapping_table::{FrameKey, HostMemory, Place};
use crate::backing::spec::Spec;
use crate::storage::{ComputeStorage, MemoryKind, StorageError};

impl<P> HostMemory<P> {
    /// Creates host memory that copies can reach. Unless `must_map` is set, it settles for a plain page
    /// where the storage has no host frames.
    pub(crate) fn create<S: ComputeStorage<Page = P>>(
        storage: &S,
        size: u64,
        must_map: bool,
    ) -> Result<Self, StorageError> {
        let mut memory = match storage.create_host_frame(size) {
            Err(StorageError::Unsupported(_)) if !must_map => {
                return Ok(Self { size, frame: None, window: Some(storage.create_on_host(size)?) });
            }
            frame => Self { size, frame: Some(frame?), window: None },
        };
        match memory.open_window(storage) {
            Ok(()) => Ok(memory),
            Err(error) => {
                _ = memory.release(storage);
                Err(error)
            }
        }
    }

    pub(super) fn open_window<S: ComputeStorage<Page = P>>(
        &mut self,
        storage: &S,
    ) -> Result<(), StorageError> {
        let (Some(frame), None) = (&self.frame, &self.window) else { return Ok(()) };
        let range = match storage.reserve_range(MemoryKind::DEFAULT, self.size) {
            Err(StorageError::OutOfMemory) => {
                return Err(StorageError::Failed(
                    "it has no addresses left for host memory".into(),
                ));
            }
            range => range?,
        };
        match storage.map(&range, 0, &[frame]) {
            Ok(()) => self.window = Some(range),
            Err(error) => {
                storage.release(range);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Releases the memory, or returns it if its window cannot be unmapped.
    pub(crate) fn release<S: ComputeStorage<Page = P>>(self, storage: &S) -> Result<(), Self> {
        if let (Some(_), Some(window)) = (&self.frame, &self.window)
            && storage.unmap(window, 0, self.size).is_err()
        {
            return Err(self);
        }
        self.window.into_iter().chain(self.frame).for_each(|page| storage.release(page));
        Ok(())
    }
}

impl<S: ComputeStorage> Device<S> {
    pub(crate) fn bytes_on_host(&self) -> u64 {
        self.mappings.bytes_on_host
    }

    /// The bytes of a pool's frames that count as reserved and as spilled, because they are moving.
    pub(crate) fn bytes_in_both_places(&self, pool: usize) -> u64 {
        let frames = self.mappings.frames.iter().map(|(_, frame)| frame);
        let both = frames.filter(|it| it.pool == pool && it.place.is_host() && it.page.is_some());
        both.map(|frame| frame.size).sum()
    }

    pub(in crate::backing) fn is_on_host(&self, key: FrameKey) -> bool {
        self.mappings.frames[key.0].place.is_host()
    }

    /// Creates a frame in host memory for a request, within the configuration's `spill`.
    pub(super) fn acquire_host_frame(
        &mut self,
        spec: &Spec,
        size: u64,
    ) -> Result<FrameKey, Refusal> {
        let frame = Some(self.storage.create_host_frame(size)?);
        let key = self.mappings.add_frame(None, spec.number, spec.kind, size);
        self.give_host_memory(key, HostMemory { size, frame, window: None });
        self.set_place(key, Place::Spilled);
        Ok(key)
    }

    pub(crate) fn give_host_memory(&mut self, key: FrameKey, memory: HostMemory<S::Page>) {
        self.mappings.bytes_on_host += memory.size;
        self.mappings.frames[key.0].host = Some(memory);
    }

    pub(crate) fn add_scratch(&mut self, size: u64, frame: S::Page) {
        self.mappings.bytes_on_host += size;
        self.mappings.scratch.insert(size, frame);
    }

    /// Notes where a frame's bytes are, and counts those in host memory.
    pub(super) fn set_place(&mut self, key: FrameKey, place: Place) {
        let frame = &mut self.mappings.frames[key.0];
        let (former, pool, size) =
            (core::mem::replace(&mut frame.place, place), frame.pool, frame.size);
        let bytes_if = |counts: bool| if counts { size } else { 0 };
        self.budget.remove_spilled(pool, bytes_if(former.is_host()));
        self.budget.add_spilled(pool, bytes_if(place.is_host()));
        self.spill.used -= bytes_if(former == Place::Spilled);
        self.spill.used += bytes_if(place == Place::Spilled);
    }

    /// Takes the host memory that no frame has, for the caller to release with no lock held. No copy
    /// may be using it. The scratch memory is included once nothing is asleep.
    pub(crate) fn take_spares(&mut self) -> Vec<HostMemory<S::Page>> {
        let table = &mut self.mappings;
        let mut spares = core::mem::take(&mut table.spares);
        if table.frames.iter().all(|(_, frame)| frame.place != Place::Asleep && !frame.moves) {
            let whole = |(size, frame)| HostMemory { size, frame: Some(frame), window: None };
            spares.extend(core::mem::take(&mut table.scratch).into_iter().map(whole));
        }
        table.bytes_on_host -= spares.iter().map(|spare| spare.size).sum::<u64>();
        spares
    }

    pub(crate) fn add_spare(&mut self, spare: HostMemory<S::Page>) {
        self.mappings.bytes_on_host += spare.size;
        self.mappings.spares.push(spare);
    }
}
