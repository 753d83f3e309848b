//! Handles, slices and bindings, and memory that is adopted.

use std::ops::Bound;
use std::sync::Arc;

use pagewell::storage::{HostStorage, SimStorage, SimStream};
use pagewell::{
    Binding, ComputeStorage, Error, Handle, MemoryKind, MemoryManagement, Preset, Request, Scope,
    Slice,
};

use crate::support::*;

#[test]
fn a_handle_is_one_pointer_that_threads_can_share() {
    fn shareable<T: Send + Sync>() -> usize {
        size_of::<Option<T>>()
    }
    assert_eq!(shareable::<Handle<HostStorage>>(), size_of::<usize>());
    assert_eq!(shareable::<MemoryManagement<HostStorage>>(), size_of::<usize>());
    shareable::<(Binding<HostStorage>, Slice<HostStorage>)>();
}

#[test]
fn a_binding_keeps_memory_alive_but_is_no_owner() {
    let (_device, memory) = sim(Preset::Sliced);
    let handle = memory.reserve(4096).unwrap();
    let binding = handle.slice(256..).unwrap().bind().unwrap();
    let copy = binding.clone();
    assert!(handle.is_unique() && !handle.is_empty());
    assert_eq!((copy.id(), copy.offset(), copy.size()), (handle.id(), 256, 3840));
    drop((handle, binding));
    assert_eq!(memory.usage().total.number_allocs, 1);
    drop(copy);
    assert_eq!(memory.usage().total.number_allocs, 0);
}

#[test]
fn slices_nest_and_stay_within_their_parent() {
    let (_device, memory) = sim(Preset::Sliced);
    let whole = Slice::from(memory.reserve(4096).unwrap());
    let part =
        whole.slice(1024..=3071).unwrap().slice((Bound::Excluded(511), Bound::Unbounded)).unwrap();
    assert_eq!((part.start(), part.len(), part.is_empty()), (1536, 1536, false));
    assert!(part.slice(1536..).unwrap().is_empty());
    let backwards = (Bound::Included(9), Bound::Excluded(8));
    for outside in [part.slice(..1537), part.slice(..=u64::MAX), part.slice(backwards)] {
        assert!(matches!(outside, Err(Error::OutOfBounds { len: 1536, .. })));
    }
    let odd = part.slice(4..).unwrap().bind();
    assert!(matches!(odd, Err(Error::Misaligned { offset: 1540, alignment: 256, .. })));
}

#[test]
fn alignment_is_of_real_addresses() {
    for preset in PRESETS.into_iter().filter(|&p| p != Preset::Virtual || cfg!(target_os = "linux"))
    {
        let memory = MemoryManagement::new(HostStorage::new(), preset).unwrap();
        for align in (0..23).map(|bits| 1 << bits) {
            let handle = memory.reserve_with(Request::new(1000).align(align)).unwrap();
            let (base, offset) = handle.export();
            assert_eq!((base.as_ptr() as u64 + offset) % align.max(256), 0, "{preset}");
            memory.write(&handle, 996, &[1; 4]).unwrap();
        }
        for align in [0, 3, 1 << 33] {
            let refused = memory.reserve_with(Request::new(1000).align(align));
            assert!(
                matches!(refused, Err(Error::InvalidAlignment { align: named, .. }) if named == align)
            );
        }
    }
}

#[test]
fn adopted_memory_is_let_go_only_after_the_device() {
    let (device, memory) = sim(config(Preset::Auto).limit(MIB));
    let page = device.create(MemoryKind::DEFAULT, 8 * MIB).unwrap();
    let owner = Arc::new(());
    let request = Request::new(8 * MIB).label("theirs");
    // SAFETY: the page outlives the handle.
    let handle = unsafe { memory.adopt(device.resolve(&page), request, owner.clone()) }.unwrap();
    memory.write(&handle, 8 * MIB - 4, &[1; 4]).unwrap();
    let usage = memory.usage().total;
    assert_eq!((usage.number_allocs, usage.bytes_in_use, usage.bytes_reserved), (1, 0, 0));
    device.launch(SimStream::DEFAULT, &handle.bind());
    drop(handle);
    assert_eq!(Arc::strong_count(&owner), 2);
    device.step();
    memory.cleanup();
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn adopted_memory_is_kept_under_an_encoder_that_outlives_the_manager() {
    let (device, owner, encoder) = (SimStorage::new(), Arc::new(()), Scope::new());
    let memory = MemoryManagement::new(device.clone(), Preset::Auto).unwrap();
    let page = device.create(MemoryKind::DEFAULT, MIB).unwrap();
    // SAFETY: the page is never released.
    let handle = unsafe { memory.adopt(device.resolve(&page), MIB, owner.clone()) }.unwrap();
    handle.use_in(&encoder).unwrap();
    drop((handle, memory));
    assert_eq!(Arc::strong_count(&owner), 2);
}

#[test]
fn nothing_is_released_under_an_encoder_that_outlives_the_manager() {
    for preset in PRESETS {
        let device = SimStorage::new();
        let memory = MemoryManagement::new(device.clone(), preset).unwrap();
        let encoder = Scope::new();
        memory.reserve(4 * MIB).unwrap().use_in(&encoder).unwrap();
        drop(memory);
        assert_eq!(device.stats().bytes_reserved, 4 * MIB, "{preset}");
    }
}

#[test]
fn no_bytes_can_be_reserved_under_a_limit_that_is_below_what_is_live() {
    fn check<S: pagewell::ComputeStorage>(storage: S, preset: Preset) {
        let memory = pagewell::MemoryManagement::new(storage, preset).unwrap();
        let live = memory.reserve(8 * MIB).unwrap();
        let reserved = memory.usage().total.bytes_reserved;
        for limit in [MIB, 0] {
            memory.set_limit(Some(limit)).unwrap();
            let empty = memory.reserve(0).unwrap();
            memory.write(&empty, 0, &[]).unwrap();
            assert_eq!((empty.bind().size(), memory.usage().total.bytes_reserved), (0, reserved));
            assert!(memory.reserve(9 * MIB).is_err(), "{preset}");
        }
        let _empty = memory.reserve(0).unwrap();
        drop(live);
        memory.trim().unwrap();
        assert_eq!(memory.usage().total.bytes_reserved, 0, "{preset}");
    }
    for preset in PRESETS {
        check(pagewell::storage::SimStorage::new(), preset);
    }
    check(pagewell::storage::HostStorage::new(), Preset::Auto);
}
