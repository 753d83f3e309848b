//! Allocations that another process opens.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{Error, Handle, MemoryManagement, Preset, Request, Share};

use crate::support::*;

fn open(theirs: &Memory, share: &Share<SimStorage>) -> Handle<SimStorage> {
    let (near, far) = UnixStream::pair().unwrap();
    share.send(&near).unwrap();
    // SAFETY: the simulated device has no real memory.
    unsafe { theirs.open_shared(&far, 0) }.unwrap()
}

fn two_processes(preset: Preset) -> (Device, Memory, Memory) {
    let (device, memory) = sim(preset);
    let theirs = MemoryManagement::new(device.0.clone(), preset).unwrap();
    (device, memory, theirs)
}

#[test]
fn both_see_the_same_bytes_in_pages_frames_and_stitches() {
    for preset in PRESETS {
        let (device, memory, theirs) = two_processes(preset);
        let _teeth: Vec<_> = reserve_many(&memory, 8, 33 * MIB).into_iter().step_by(2).collect();
        for size in [0, 100, 1000, 3 * MIB + 1, 90 * MIB, 20 * GIB] {
            let handle = memory.reserve(size).unwrap();
            device.launch(SimStream::DEFAULT, &handle.bind());
            let share = memory.share_with_neighbours(&handle).unwrap();
            let opened = open(&theirs, &share);
            order(&device, SimStream::DEFAULT, SimStream::new(1));
            device.launch(SimStream::new(1), &opened.bind());
            device.fill(&opened.bind(), 7);
            assert!(opened.len() == size && device.holds(&handle.bind(), 7), "{preset}: {size}");
            device.step();
            drop(opened);
            theirs.trim().unwrap();
        }
        drop((memory, _teeth));
        assert_eq!((device.stats().pages, device.stats().bytes_of_addresses), (0, 0), "{preset}");
    }
}

#[test]
fn a_shared_allocation_outlives_its_handle_a_compaction_and_a_sleep_of_either_side() {
    for preset in [Preset::Auto, Preset::Sliced] {
        for size in [64 * KIB, 5 * MIB] {
            let (device, memory, theirs) = two_processes(preset);
            let handle = reserve_many(&memory, 20, size).swap_remove(10);
            device.fill(&handle.bind(), 7);
            let share = memory.share_with_neighbours(&handle).unwrap();
            let opened = open(&theirs, &share);
            drop(handle);
            memory.compact(u64::MAX).unwrap();
            reserve_many(&memory, 20, size).iter().for_each(|it| device.fill(&it.bind(), 8));
            // SAFETY: the simulated device has no real memory.
            let [ours, _] = [&memory, &theirs].map(|it| unsafe { it.sleep(|_, _| false) }.unwrap());
            assert!(ours.bytes_resident >= size && device.holds(&opened.bind(), 7), "{preset}");
            drop((opened, theirs, share));
            memory.wake().unwrap();
            assert_eq!(device.held(), 0, "{preset}");
        }
    }
}

#[test]
fn what_was_opened_is_not_shared_again() {
    let (_device, memory, theirs) = two_processes(Preset::Auto);
    let share = memory.share_with_neighbours(&memory.reserve(4 * MIB).unwrap()).unwrap();
    let opened = open(&theirs, &share);
    assert!(matches!(theirs.share(&opened), Err(Error::InvalidState(_))));
    assert!(matches!(memory.share_with_neighbours(&opened), Err(Error::ForeignHandle)));
    drop((opened, theirs));
}

#[test]
fn a_message_that_is_cut_short_or_damaged_is_an_error_and_leaks_nothing() {
    let (device, memory, theirs) = two_processes(Preset::Auto);
    let share = memory.share_with_neighbours(&memory.reserve(4 * GIB).unwrap()).unwrap();
    let (mut message, (near, mut far)) = (Vec::new(), UnixStream::pair().unwrap());
    share.send(&near).unwrap();
    drop(near);
    far.read_to_end(&mut message).unwrap();
    let changed = |at: usize, byte: u8| [&message[..at], &[byte], &message[at + 1..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "socket"),
        (message[..message.len() - 1].to_vec(), "socket"),
        (changed(0, b'x'), "no shared allocation"),
        (changed(15, 1), "header is damaged"),
        (changed(36, 9), "does not lie within"),
        (changed(48, 1), "descriptor is missing"),
        (changed(56, 200), "part is damaged"),
        (changed(56, 3), "another type of storage"),
    ] {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&bytes).unwrap();
        drop(near);
        // SAFETY: the simulated device has no real memory.
        let error = unsafe { theirs.open_shared(&far, 0) }.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let (near, _) = UnixStream::pair().unwrap();
    assert!(matches!(share.send(&near), Err(Error::Storage(_))));
    drop((share, memory));
    assert_eq!(device.stats().pages, 0);
}

/// The test runs itself as the second process, whose standard input is the socket.
#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn two_real_processes_share_host_memory() {
    use std::os::fd::{AsFd, OwnedFd};
    use std::process::{Command, Stdio};

    const LEN: u64 = 9 * MIB + 4;
    let storage =
        pagewell::storage::HostStorage::new().with_capacity(GIB).with_granularity(Some(4 * KIB));
    let memory = MemoryManagement::new(storage, Preset::Auto).unwrap();
    if std::env::var_os("SECOND_PROCESS").is_some() {
        let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        // SAFETY: the first process keeps its share until this one has ended.
        let opened = unsafe { memory.open_shared(&socket, 0) }.unwrap();
        assert!(read_all(&memory, &opened) == pattern(1, LEN));
        return memory.write(&opened, 0, &pattern(2, LEN)).unwrap();
    }
    let [_neighbour, handle] =
        [3000, LEN].map(|size| memory.reserve_with(Request::new(size).shareable()).unwrap());
    memory.write(&handle, 0, &pattern(1, LEN)).unwrap();
    let (share, (near, far)) = (memory.share(&handle).unwrap(), UnixStream::pair().unwrap());
    let mut second = Command::new(std::env::current_exe().unwrap())
        .arg("two_real_processes")
        .env("SECOND_PROCESS", "1")
        .stdin(OwnedFd::from(far))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    share.send(&near).unwrap();
    assert!(second.wait().unwrap().success());
    assert!(read_all(&memory, &handle) == pattern(2, LEN));
}

#[test]
fn only_shareable_memory_is_shared_and_its_page_serves_nothing_else() {
    for preset in PRESETS {
        let (device, memory, theirs) = two_processes(preset);
        let refusal = memory.share(&memory.reserve(2 * MIB).unwrap()).unwrap_err().to_string();
        assert!(refusal.contains("`Request::shareable`"), "{refusal}");
        memory.trim().unwrap();
        let [handle, other] =
            [(); 2].map(|()| memory.reserve_with(Request::new(100).shareable()).unwrap());
        device.fill(&handle.bind(), 7);
        let share = memory.share(&handle).unwrap();
        assert!(
            device.holds(&open(&theirs, &share).bind(), 7) && place(&handle).0 != place(&other).0
        );
        drop((share, handle, other));
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn an_import_is_closed_by_its_drop_with_no_further_call() {
    for preset in PRESETS {
        let (device, memory, theirs) = two_processes(preset);
        let [(_, own), (id, other)] = streams(&theirs);
        let share =
            memory.share(&memory.reserve_with(Request::new(MIB).shareable()).unwrap()).unwrap();
        let opened = open(&theirs, &share);
        opened.use_on(id).unwrap();
        [own, other].into_iter().for_each(|stream| device.launch(stream, &opened.bind()));
        drop((opened, share));
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn the_descriptor_of_shared_host_memory_shows_that_allocation_and_nothing_else() {
    use std::os::unix::fs::FileExt;

    use pagewell::ComputeStorage;
    use pagewell::storage::HostStorage;

    let storage = HostStorage::new();
    let memory = MemoryManagement::new(storage.clone(), Preset::Auto).unwrap();
    let private = memory.reserve(8 * MIB).unwrap();
    memory.write(&private, 0, &[1; 8 << 20]).unwrap();
    let (near, _far) = UnixStream::pair().unwrap();
    assert!(memory.share_with_neighbours(&private).unwrap().send(&near).is_err());

    let frame = storage.create_shareable_frame(Default::default(), 2 * MIB).unwrap();
    let file = std::fs::File::from(storage.export_frame(&frame).unwrap().descriptor.unwrap());
    let mut bytes = vec![9; 4 << 20];
    assert_eq!(file.read_at(&mut bytes, 0).unwrap(), 2 << 20);
    assert!(bytes[..2 << 20].iter().all(|&byte| byte == 0));
}
