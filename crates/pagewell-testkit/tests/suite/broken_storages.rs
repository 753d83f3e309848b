//! The storage suite catches storages that are broken on purpose.

use std::cell::RefCell;

use pagewell::storage::{CopyRange, HostPage, HostResource, HostStorage, Limits, StorageError};
use pagewell::{ComputeStorage, MemoryKind};
use pagewell_testkit::{Failure, StorageSuite};

type Outcome<T = ()> = Result<T, StorageError>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    WritesOneByteTooMany,
    /// Its fences pass while the work before them is still queued, so memory would be reused early.
    FencePassesEarly,
    IgnoresAWaitOnTheDevice,
    LeaksOnRelease,
    MakesShortPages,
    MisnamesAFullDevice,
    OverstatesItsAlignment,
    CopiesOnlyTheFirstRange,
    MapsInReverse,
    DeclaresAnAbilityThatItLacks,
    MakesShortFramesOnTheHost,
    AcceptsAnyPeer,
    OpensAnotherFrame,
}

/// Host memory with a second stream, whose writes are queued until something waits for them.
struct Queued {
    host: HostStorage,
    queue: RefCell<Vec<(HostResource, u64, Vec<u8>)>>,
    flaw: Flaw,
}

impl Queued {
    fn run_queue(&self) -> Outcome {
        self.queue.take().iter().try_for_each(|(to, at, data)| self.write_now(to, *at, data))
    }

    fn write_now(&self, to: &HostResource, offset: u64, data: &[u8]) -> Outcome {
        // SAFETY: host storage checks the range, and the suite makes no reference into its pages.
        unsafe { self.host.write(&(), to, offset, data) }
    }
}

impl ComputeStorage for Queued {
    type Page = HostPage;
    type Resource = HostResource;
    /// True for the second stream.
    type Stream = bool;
    type Fence = ();

    fn limits(&self, kind: MemoryKind) -> Outcome<Limits> {
        let mut limits = self.host.limits(kind)?;
        if self.flaw == Flaw::OverstatesItsAlignment {
            limits.alignment = 1 << 16;
        }
        Ok(limits)
    }

    fn create(&self, kind: MemoryKind, size: u64) -> Outcome<HostPage> {
        match self.host.create(kind, size - u64::from(self.flaw == Flaw::MakesShortPages)) {
            Err(_) if self.flaw == Flaw::MisnamesAFullDevice => {
                Err(StorageError::Failed("full".into()))
            }
            outcome => outcome,
        }
    }

    fn release(&self, page: HostPage) {
        if self.flaw != Flaw::LeaksOnRelease {
            self.host.release(page);
        }
    }

    fn resolve(&self, page: &HostPage) -> HostResource {
        self.host.resolve(page)
    }

    fn address(&self, resource: &HostResource) -> u64 {
        self.host.address(resource)
    }

    fn default_stream(&self) -> bool {
        false
    }

    fn record_fence(&self, _: &bool) -> Outcome {
        Ok(())
    }

    fn poll_fence(&self, (): &()) -> Outcome<bool> {
        Ok(self.flaw == Flaw::FencePassesEarly || self.queue.borrow().is_empty())
    }

    fn wait_fence(&self, (): &()) -> Outcome {
        if self.poll_fence(&())? { Ok(()) } else { self.run_queue() }
    }

    fn wait_on_device(&self, _: &bool, (): &()) -> Outcome {
        if self.flaw == Flaw::IgnoresAWaitOnTheDevice { Ok(()) } else { self.run_queue() }
    }

    unsafe fn write(&self, second: &bool, to: &HostResource, offset: u64, data: &[u8]) -> Outcome {
        if *second {
            self.queue.borrow_mut().push((to.clone(), offset, data.into()));
            return Ok(());
        }
        if self.flaw == Flaw::WritesOneByteTooMany {
            // Past the end of a page there is nothing to spoil.
            let _ = self.write_now(to, offset + data.len() as u64, &[0]);
        }
        self.write_now(to, offset, data)
    }

    unsafe fn read(&self, _: &bool, from: &HostResource, offset: u64, data: &mut [u8]) -> Outcome {
        // SAFETY: the caller's promise is the same.
        unsafe { self.host.read(&(), from, offset, data) }
    }

    unsafe fn copy(&self, _: &bool, copies: &[CopyRange<HostResource>]) -> Outcome {
        let copies = match self.flaw {
            Flaw::CopiesOnlyTheFirstRange => &copies[..1],
            Flaw::DeclaresAnAbilityThatItLacks => {
                return Err(StorageError::Unsupported("copying bytes"));
            }
            _ => copies,
        };
        // SAFETY: the caller's promise is the same.
        unsafe { self.host.copy(&(), copies) }
    }

    fn reserve_range(&self, kind: MemoryKind, size: u64) -> Outcome<HostPage> {
        self.host.reserve_range(kind, size)
    }

    fn create_frame(&self, kind: MemoryKind, size: u64) -> Outcome<HostPage> {
        self.host.create_frame(kind, size)
    }

    fn map(&self, range: &HostPage, offset: u64, frames: &[&HostPage]) -> Outcome {
        let mut frames = frames.to_vec();
        if self.flaw == Flaw::MapsInReverse {
            frames.reverse();
        }
        self.host.map(range, offset, &frames)
    }

    fn unmap(&self, range: &HostPage, offset: u64, size: u64) -> Outcome {
        self.host.unmap(range, offset, size)
    }

    fn create_host_frame(&self, size: u64) -> Outcome<HostPage> {
        let granule = self.host.limits(MemoryKind::DEFAULT)?.granularity.unwrap_or(0);
        let is_short = self.flaw == Flaw::MakesShortFramesOnTheHost && size > granule;
        self.host.create_host_frame(if is_short { size - granule } else { size })
    }

    fn add_peer(&self, peer: u32) -> Outcome {
        if self.flaw == Flaw::AcceptsAnyPeer { Ok(()) } else { self.host.add_peer(peer) }
    }

    fn open_to_peer(&self, _: &HostPage, _: u64, _: u64, _: u32) -> Outcome {
        Ok(())
    }

    #[cfg(unix)]
    fn create_shareable_frame(&self, kind: MemoryKind, size: u64) -> Outcome<HostPage> {
        self.host.create_shareable_frame(kind, size)
    }

    #[cfg(unix)]
    fn export_frame(&self, frame: &HostPage) -> Outcome<pagewell::storage::PageToken> {
        self.host.export_frame(frame)
    }

    #[cfg(unix)]
    unsafe fn import_frame(
        &self,
        token: pagewell::storage::PageToken,
        size: u64,
    ) -> Outcome<HostPage> {
        if self.flaw == Flaw::OpensAnotherFrame {
            return self.host.create_frame(MemoryKind::DEFAULT, size);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.host.import_frame(token, size) }
    }
}

fn suite(flaw: Flaw) -> Result<(), Failure> {
    let host = HostStorage::new().with_capacity(64 << 20).with_granularity(Some(1 << 16));
    StorageSuite::new(Queued { host, queue: RefCell::default(), flaw }).second_stream(true).run()
}

#[test]
fn the_storage_passes_while_it_is_whole() {
    suite(Flaw::None).unwrap();
}

macro_rules! caught {
    ($($(#[$only:meta])? $name:ident: $flaw:ident by $check:literal;)*) => {$(
        #[test]
        $(#[$only])?
        fn $name() {
            let report = suite(Flaw::$flaw).expect_err("the suite passed a broken storage");
            assert!(report.to_string().starts_with($check), "{report}");
        }
    )*};
}

caught! {
    an_overlap_by_one_byte_is_caught: WritesOneByteTooMany by "partial access";
    a_fence_that_passes_early_is_caught: FencePassesEarly by "order between streams";
    an_ignored_wait_is_caught: IgnoresAWaitOnTheDevice by "order between streams";
    a_leak_is_caught: LeaksOnRelease by "capacity: released pages leak";
    a_short_page_is_caught: MakesShortPages by "pages";
    a_full_device_that_does_not_say_so_is_caught: MisnamesAFullDevice by "capacity: a full device";
    a_false_alignment_is_caught: OverstatesItsAlignment by "pages";
    a_dropped_copy_is_caught: CopiesOnlyTheFirstRange by "copies: byte";
    a_missing_ability_is_caught: DeclaresAnAbilityThatItLacks by "copies: a call";
    #[cfg(target_os = "linux")]
    frames_in_the_wrong_order_are_caught: MapsInReverse by "mapping";
    #[cfg(target_os = "linux")]
    a_short_frame_on_the_host_is_caught: MakesShortFramesOnTheHost by "host frames";
    a_peer_that_cannot_exist_is_caught: AcceptsAnyPeer by "peers";
    #[cfg(target_os = "linux")]
    opening_other_memory_is_caught: OpensAnotherFrame by "sharing";
}
