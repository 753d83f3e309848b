//! Every storage call fails in turn. Nothing live is lost, nothing leaks, and the manager recovers.

use pagewell::storage::{SimStorage, SimStream, StorageError};
use pagewell::{Error, MemoryManagement, Preset};
use pagewell_testkit::{Fault, FaultyStorage, Search, Sequence};

const PRESETS: [Preset; 5] =
    [Preset::Virtual, Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct];

/// Stitches, borrows, sweeps, compacts, grows, shrinks, captures and runs into the limit.
const TOUR: &str = "
    device tight
    reserve size=4194304
    reserve size=4194304
    reserve size=4194304
    reserve size=4194304
    drop item=0
    drop item=1
    reserve size=10000000
    use item=2 stream=1
    drop item=2
    reserve size=9000000 stream=2
    reserve size=60000
    reserve size=60000
    reserve size=1000
    drop item=3
    drop item=3
    compact size=99999999
    growable size=20000000
    resize size=5000000
    resize size=100
    drop item=2
    step
    cleanup
    cleanup
    capture
    reserve size=3000000
    end-capture
    replay stream=1
    drop item=4
    drop-graph
    retire stream=1
    reserve size=30000000
    drop item=4
    trim
";

#[test]
fn every_call_of_a_tour_fails_in_turn() {
    for preset in PRESETS {
        let tour = TOUR.parse::<Sequence>().unwrap().config(preset);
        let reach = tour.run_with_every_fault().unwrap();
        assert!(reach.sequences > 100 && reach.faults >= reach.sequences - 1, "{preset}: {reach}");
        assert_eq!(reach.stitches > 0, preset == Preset::Virtual);
    }
}

/// Shares graphs' temporaries, a page and frames; grants access; sleeps twice, with a stitch and a
/// growable buffer; and drops memory in its sleep.
const SERVER: &str = "
    device tight
    reserve size=4194304
    reserve size=4194304 label=1
    reserve size=4194304
    reserve size=4194304
    drop item=0
    drop item=1
    reserve size=7000000 label=1
    reserve size=3000000 persistent=1
    reserve size=1000
    growable size=9000000
    resize size=3000000
    share item=3
    share item=4
    grant
    capture item=1
    reserve size=3000000
    drop item=6
    end-capture
    capture item=1
    reserve size=2500000
    end-capture
    replay
    sleep item=3
    try-reserve size=1
    drop item=0
    wake
    replay item=1
    sleep item=4
    wake
    wake
";

#[test]
fn every_call_of_a_server_fails_in_turn() {
    for preset in [Preset::Auto, Preset::Virtual] {
        let tour = SERVER.parse::<Sequence>().unwrap().config(preset);
        let whole = tour.run().unwrap();
        assert_eq!((whole.sleeps, whole.temporaries_shared, whole.stitches > 0), (2, 1, true));
        assert_eq!(tour.run_with_every_fault().unwrap().fallbacks > 0, preset == Preset::Auto);
    }
}

#[test]
fn auto_goes_on_where_no_frame_can_be_made_whatever_the_error() {
    for error in [StorageError::OutOfMemory, StorageError::Failed("not supported".into())] {
        let storage = FaultyStorage::new(SimStorage::new());
        storage.inject(Fault::after(0).for_good().only_frames().error(error));
        let named = MemoryManagement::new(storage.clone(), Preset::Virtual).unwrap();
        assert!(named.reserve(500 << 20).is_err());
        let memory = MemoryManagement::new(storage.clone(), Preset::Auto).unwrap();
        let (_first, faults) = (memory.reserve(500 << 20).unwrap(), storage.faults());
        let _more = [(); 5].map(|()| memory.reserve(500 << 20).unwrap());
        // Each growth tries to map again, once.
        assert_eq!(
            (memory.usage().mapping_refusal.is_some(), storage.faults()),
            (true, faults + 5)
        );
        storage.heal();
        let _mapped = memory.reserve(500 << 20).unwrap();
        assert_eq!(memory.usage().mapping_refusal, None);
    }
}

#[test]
#[cfg(unix)]
fn an_opening_that_fails_at_any_call_leaves_nothing_open() {
    let device = SimStorage::new();
    let memory = MemoryManagement::new(device.clone(), Preset::Auto).unwrap();
    let share = memory.share_with_neighbours(&memory.reserve(72 << 20).unwrap()).unwrap();
    let theirs = MemoryManagement::new(FaultyStorage::new(device.clone()), Preset::Auto).unwrap();
    let (before, mut failures) = (device.stats().mappings, 0);
    for calls in 0..40 {
        let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
        share.send(&near).unwrap();
        let fault = Fault::after(calls / 2);
        theirs.storage().inject(if calls % 2 == 0 { fault } else { fault.for_good() });
        // SAFETY: the simulated device has no real memory.
        failures += usize::from(unsafe { theirs.open_shared(&far, 0) }.is_err());
        theirs.storage().heal();
        theirs.trim().unwrap();
        assert_eq!(device.stats().mappings, before);
    }
    drop((share, memory));
    assert!((10..40).contains(&failures) && device.violations().is_empty());
    assert_eq!((device.stats().pages, device.stats().bytes_of_addresses), (0, 0));
}

#[test]
fn every_call_of_random_sequences_fails_in_turn() {
    let reach = Search::new().sequences(16).operations(40).with_every_fault().run().unwrap();
    assert!(reach.faults > 1000, "{reach}");
}

fn busy(preset: Preset) -> (SimStorage, MemoryManagement<FaultyStorage<SimStorage>>) {
    let device = SimStorage::new();
    let memory = MemoryManagement::new(FaultyStorage::new(device.clone()), preset).unwrap();
    let handle = memory.reserve(8 << 20).unwrap();
    device.launch(SimStream::DEFAULT, &handle.bind());
    (device, memory)
}

#[test]
fn what_cannot_be_shown_to_be_safe_is_not_released() {
    for preset in PRESETS {
        let (device, memory) = busy(preset);
        memory.storage().inject(Fault::after(0).for_good());
        assert!(matches!(memory.trim(), Err(Error::Storage(_))), "{preset}");
        drop(memory);
        assert_eq!((device.stats().bytes_reserved, device.violations().len()), (8 << 20, 0));
    }
}

#[test]
fn a_lost_device_is_an_error_and_its_pages_are_released() {
    for preset in [Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct] {
        let (device, memory) = busy(preset);
        let lost = StorageError::DeviceLost("unplugged".into());
        memory.storage().inject(Fault::after(0).for_good().error(lost.clone()));
        device.step();
        assert_eq!(memory.reserve(64 << 20).err(), Some(Error::Storage(lost)), "{preset}");
        drop(memory);
        assert_eq!(device.stats().bytes_reserved, 0, "{preset}");
    }
}

#[test]
fn a_trim_that_succeeds_has_released_everything() {
    let fails = |calls: &u64| {
        let (device, memory) = busy(Preset::Virtual);
        memory.storage().inject(Fault::after(*calls).for_good());
        let failed = memory.trim().is_err();
        assert_eq!(failed, device.stats().bytes_reserved > 0, "after {calls} calls");
        memory.storage().heal();
        assert_eq!((memory.trim(), device.stats().bytes_reserved), (Ok(()), 0));
        failed
    };
    assert!((4..30).contains(&(0..30).filter(fails).count()));
}
