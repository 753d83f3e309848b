//! Mapped host memory across `fork`. It has a process of its own, so that no other test's thread
//! holds a lock at the fork.
#![cfg(all(feature = "std", target_os = "linux", target_pointer_width = "64", not(loom)))]

use pagewell::storage::HostStorage;
use pagewell::{MemoryManagement, Preset};

#[test]
fn a_child_can_neither_write_nor_release_its_parents_memory() {
    let memory = MemoryManagement::new(HostStorage::new(), Preset::Virtual).unwrap();
    let live = memory.reserve(4 << 20).unwrap();
    memory.write(&live, 0, b"parent").unwrap();

    // SAFETY: no other thread is running, and the child ends in `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused =
            memory.write(&live, 0, b"child!").is_err() && memory.reserve(8 << 20).is_err();
        drop((live, memory));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);

    let mut bytes = [0; 6];
    memory.read(&live, 0, &mut bytes).unwrap();
    assert_eq!((&bytes, status), (b"parent", 0));
}
