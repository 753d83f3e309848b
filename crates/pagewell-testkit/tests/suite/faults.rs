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
