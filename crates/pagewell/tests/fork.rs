//! Mapped host memory across `fork`. It has a process of its own, so that no other test's thread
//! holds a lock at the fork.
#![cfg(all(feature = "std", target_os = "linux", target_pointer_width = "64", not(loom)))]

use std::io::{Read, Write};

use pagewell::storage::HostStorage;
use pagewell::{MemoryManagement, Preset};

#[test]
fn after_a_fork_neither_process_sees_the_others_later_writes() {
    for &preset in Preset::ALL {
        let memory = MemoryManagement::new(HostStorage::new(), preset).unwrap();
        let mut live: Vec<_> = (0..8).map(|_| memory.reserve(6 << 20).unwrap()).collect();
        // Under `auto` the last of these is stitched from the holes.
        live = live.into_iter().step_by(2).collect();
        live.extend([100, 20 << 20].map(|size| memory.reserve(size).unwrap()));
        let write =
            |bytes: &[u8; 6]| live.iter().all(|it| memory.write(it, it.len() - 6, bytes).is_ok());
        let holds = |bytes: &[u8; 6]| {
            let mut found = [0; 6];
            live.iter()
                .all(|it| memory.read(it, it.len() - 6, &mut found).is_ok() && found == *bytes)
        };
        assert!(write(b"before"));
        let (mut written, mut tell) = std::io::pipe().unwrap();

        // SAFETY: no other thread is running, and the child ends in `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_right = written.read_exact(&mut [0]).is_ok()
                && holds(b"before")
                && write(b"child!")
                && holds(b"child!")
                && memory.reserve(64 << 20).is_ok_and(|new| memory.write(&new, 0, b"new").is_ok());
            drop((live, memory));
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(i32::from(!is_right)) };
        }
        assert!(write(b"parent"));
        tell.write_all(&[1]).unwrap();
        let mut status = -1;
        // SAFETY: the pointer is to a local.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        assert!(status == 0 && holds(b"parent"), "{preset}: {status}");
    }
}
