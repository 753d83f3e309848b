//! Some devices notice finished work only when they are polled. A poll has a cost: on wgpu it takes
//! the device's locks and runs the program's callbacks.

use std::sync::atomic::Ordering;

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{MemoryManagement, Preset, StreamId};

use crate::hooked::Hooked;
use crate::support::*;

#[test]
fn a_miss_polls_only_while_freed_memory_awaits_the_device_and_never_in_a_capture() {
    let device = Device(SimStorage::new());
    let memory = MemoryManagement::new(Hooked::new(device.clone()), Preset::Exclusive).unwrap();
    let mut live = Vec::new();
    let mut polls_in_a_miss = || {
        memory.storage().polls.store(0, Ordering::Relaxed);
        live.push(memory.reserve(8 * MIB).unwrap());
        memory.storage().polls.load(Ordering::Relaxed)
    };
    assert_eq!(polls_in_a_miss(), 0, "nothing is in flight");

    let (other, in_flight) = (SimStream::new(1), memory.reserve(MIB).unwrap());
    in_flight.use_on(memory.register_stream(other).unwrap()).unwrap();
    device.launch(other, &in_flight.bind());
    drop(in_flight);
    assert!(polls_in_a_miss() > 0, "a free awaits the other stream");

    let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
    assert_eq!(polls_in_a_miss(), 0, "a capture is in progress");
    drop(capture);
}
