//! Sleep and wake.

use pagewell::{Error, Lifetime, Preset, Request};

use crate::gpu::{MIB, address};

#[test]
fn whole_card_asleep_the_driver_has_99_percent_of_16_gib_back() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Auto), gpu.context.default_stream());
    let weights =
        memory.reserve_with(Request::new(300 * MIB).lifetime(Lifetime::Persistent)).unwrap();
    let teeth: Vec<_> = (0..64).map(|_| memory.reserve(256 * MIB).unwrap()).collect();
    let _teeth: Vec<_> = teeth.into_iter().step_by(2).collect();
    let stitched = memory.reserve_with(Request::new(600 * MIB).label("kept")).unwrap();
    let (_rest, small) = (memory.reserve(7 << 30).unwrap(), memory.reserve(4096).unwrap());
    assert!(memory.usage().activity.stitches > 0);
    let kept = [(&weights, 1), (&stitched, 2), (&small, 3)];
    // The sleep must wait for these.
    kept.iter().for_each(|(it, value)| gpu.fill(&stream, address(it), it.len(), *value, 50));

    let (held, free) = (memory.totals().bytes_reserved, gpu.free_bytes());
    // SAFETY: nothing touches the memory before the wake.
    unsafe { memory.sleep(|lifetime, label| lifetime == Lifetime::Persistent || label.is_some()) }
        .unwrap();
    let back = gpu.free_bytes() - free;
    println!("the driver has back {} of {} MiB", back / MIB, held / MIB);
    assert!(held >= 16 << 30 && back >= held / 100 * 99);
    assert_eq!(memory.reserve(1).err(), Some(Error::Asleep));

    let other_program = gpu.memory(Preset::Direct);
    let taken = other_program.reserve(gpu.free_bytes() - (4 << 30)).unwrap();
    gpu.fill(&stream, address(&taken), 1 << 30, 9, 0);
    let free = gpu.free_bytes();
    assert!(matches!(memory.wake(), Err(Error::OutOfMemory(_))));
    assert!(gpu.free_bytes() + 64 * MIB >= free);
    drop((taken, other_program));
    memory.wake().unwrap();
    assert!(kept.iter().all(|(it, value)| gpu.holds(&memory, it, *value)));
}

#[test]
fn a_graph_runs_after_a_wake() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let on = pool.on(&gpu.stream()).unwrap();
    let constants = on.alloc_from(&vec![5u32; 1 << 20]).unwrap();
    let mut output = on.alloc_zeros::<u32>(1 << 20).unwrap();
    let capture = on.begin_capture().unwrap();
    let mut temporary = on.alloc_zeros::<u32>(1 << 20).unwrap();
    on.stream().memcpy_dtod(&constants, &mut temporary).unwrap();
    on.stream().memcpy_dtod(&temporary, &mut output).unwrap();
    drop((constants, temporary));
    let graph = capture.finish().unwrap();
    for _ in 0..2 {
        // SAFETY: nothing touches the memory before the wake.
        let done = unsafe { pool.memory().sleep(|_, _| true) }.unwrap();
        assert_eq!((done.bytes_saved, done.bytes_resident), (12 * MIB, 0));
        pool.memory().wake().unwrap();
        on.stream().memset_zeros(&mut output).unwrap();
        // SAFETY: the graph uses only the pool's memory.
        unsafe { graph.launch() }.unwrap();
        assert!(on.stream().clone_dtoh(&output).unwrap() == vec![5; 1 << 20]);
    }
}
