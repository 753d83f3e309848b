//! What a program may expect of cubecl's CUDA memory. `cargo xtask burn` adds this file to
//! cubecl-cuda's own tests, so it runs both on cubecl's pools and on pagewell.
//! The tests without `kernel` in their names also run on a mock of the driver.

use std::sync::{Mutex, MutexGuard, mpsc};
use std::thread;

use cubecl_common::bytes::Bytes;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;
use cubecl_core::server::Handle;
use cubecl_cuda::CudaRuntime;
use cubecl_environment::future::block_on;
use cubecl_server::memory_management::{MemoryScope, MemoryUsage};
use cubecl_server::runtime::Runtime;

const MIB: usize = 1 << 20;

/// The tests share a device, whose captures and usage would disturb each other.
fn alone() -> (MutexGuard<'static, ()>, Client) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    (turn, CudaRuntime::client(&Default::default()))
}

fn filled(client: &Client, byte: u8, len: usize) -> Handle {
    client.create_from_slice(&vec![byte; len])
}

fn holds(client: &Client, handle: &Handle, byte: u8, len: usize) -> bool {
    *client.read_one(handle.clone()).unwrap() == *vec![byte; len]
}

fn usage(client: &Client) -> MemoryUsage {
    block_on(client.sync()).unwrap();
    client.memory_report(MemoryScope::Device).usage()
}

#[test]
fn threads_that_pass_memory_on_read_what_was_written() {
    let (_turn, client) = alone();
    let (sender, receiver) = mpsc::sync_channel(4);
    thread::scope(|threads| {
        for thread in 0..4 {
            let (client, sender) = (&client, sender.clone());
            threads.spawn(move || {
                for step in 0..60 {
                    let (byte, len) = (thread * 60 + step, 1 + (usize::from(step) * 77_773) % MIB);
                    drop(filled(client, 255, len));
                    sender.send((filled(client, byte, len), byte, len)).unwrap();
                }
            });
        }
        drop(sender);
        let checked =
            receiver.iter().filter(|(handle, byte, len)| holds(&client, handle, *byte, *len));
        assert_eq!(checked.count(), 240);
    });
}

#[test]
fn a_graph_keeps_older_memory_that_it_writes_until_it_is_dropped() {
    let (_turn, client) = alone();
    let before = usage(&client).bytes_in_use;
    let target = filled(&client, 0, 4096);
    let write = || client.write(&target, Bytes::from_bytes_vec(vec![1; 4096]));
    client.graph_prepare().unwrap();
    write();
    client.start_capture().unwrap();
    write();
    let graph = client.stop_capture().unwrap();
    drop(target);

    let others: Vec<_> = (0..8).map(|_| filled(&client, 2, 4096)).collect();
    // SAFETY: the graph only writes memory that it keeps.
    unsafe { graph.replay() }.unwrap();
    assert!(others.iter().all(|other| holds(&client, other, 2, 4096)));
    drop((graph, others));
    assert_eq!(usage(&client).bytes_in_use, before);
}

#[cube(launch)]
fn copy_word(from: &[u32], to: &mut [u32]) {
    to[0] = from[0];
}

/// cubecl itself keeps what a graph writes, but leaves what it only reads to the allocator.
#[test]
fn a_graph_keeps_older_memory_that_its_kernel_reads() {
    let (_turn, client) = alone();
    let (from, to) = (filled(&client, 7, 4), filled(&client, 0, 4));
    // SAFETY: each buffer has one word.
    let word = |handle: &Handle| unsafe { BufferArg::from_raw_parts(handle.clone(), 1) };
    let one = || CubeCount::Static(1, 1, 1);
    let launch = || copy_word::launch(&client, one(), CubeDim::new_1d(1), word(&from), word(&to));
    client.graph_prepare().unwrap();
    launch();
    client.start_capture().unwrap();
    launch();
    let graph = client.stop_capture().unwrap();
    drop(from);

    let _others: Vec<_> = (0..8).map(|_| filled(&client, 2, 4)).collect();
    // SAFETY: the graph keeps its memory.
    unsafe { graph.replay() }.unwrap();
    assert!(holds(&client, &to, 7, 4));
}

#[test]
fn a_graph_may_allocate_a_little_more_than_its_warm_up_did_but_not_much() {
    let (_turn, client) = alone();
    let capture = |warm_up: usize, recorded: usize| {
        client.graph_prepare().unwrap();
        drop(client.empty(warm_up));
        client.start_capture().unwrap();
        let _temporary = client.empty(recorded);
        client.stop_capture().is_ok()
    };
    assert!(capture(4 * MIB, 4 * MIB + 4096));
    assert!(!capture(4 * MIB, 64 * MIB));
    assert!(holds(&client, &filled(&client, 3, 64), 3, 64));
}

#[test]
fn every_mode_is_counted_and_given_back() {
    let (_turn, client) = alone();
    client.memory_cleanup().unwrap();
    let before = usage(&client);
    let make = |byte| filled(&client, byte, 32 * MIB);
    let handles = [
        make(0),
        client.memory_persistent_allocation(1, make),
        client.memory_dedicated_allocation(2, make),
    ];
    assert!((0..).zip(&handles).all(|(byte, handle)| holds(&client, handle, byte, 32 * MIB)));
    assert!(holds(&client, &client.empty(0), 0, 0));
    assert_eq!(usage(&client).bytes_in_use - before.bytes_in_use, 96 << 20);
    drop(handles);
    client.memory_cleanup().unwrap();
    assert!(usage(&client).bytes_reserved <= before.bytes_reserved);
}
