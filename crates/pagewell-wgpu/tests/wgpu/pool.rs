//! What `WgpuPool` does with threads, blocking calls and wgpu's own errors. The checks that a browser
//! can run too are in `browser/pool.rs`.

use std::sync::Barrier;
use std::sync::mpsc::{Receiver, Sender, channel};

use pagewell::{Error, Preset, Request};
use pagewell_wgpu::wgpu::BufferUsages;
use pagewell_wgpu::{
    BindGroup, Buffer, Encoder, PooledBuffer, WgpuHandle, WgpuMemory, WgpuPool, kind,
};
use pollster::block_on;

use crate::gpu::{MIB, PRESETS, storage};
use crate::kernels::{Kernel, Rig};

type Everything = (PooledBuffer, WgpuHandle, WgpuMemory, WgpuPool, Buffer, BindGroup, Encoder);

#[test]
fn every_type_can_go_through_a_channel_in_a_task() {
    fn needs_send<T: Send>(task: T) -> T {
        task
    }
    let (sender, receiver) = flume::bounded::<flume::Sender<Option<Everything>>>(1);
    let (reply, replies) = flume::bounded(1);
    sender.send(reply).unwrap();
    let task = async move { receiver.recv_async().await.unwrap().send_async(None).await.is_ok() };
    assert!(block_on(needs_send(task)) && replies.recv().unwrap().is_none());
}

#[test]
fn a_blocking_read_and_write_may_be_longer_than_a_piece() {
    let rig = Rig::new(&storage(), Preset::Auto);
    let data: Vec<u8> = (0..20 * MIB + 3).map(|at| (at % 251) as u8).collect();
    let buffer = rig.filled(&data);
    assert!(rig.pool.read(&buffer.slice(1..).unwrap()).unwrap() == data[1..]);
    assert!(block_on(rig.bytes(&buffer)) == data, "nothing but the pool polls the device");
}

#[test]
fn wgpus_own_complaints_are_errors_and_nothing_runs() {
    let rig = Rig::new(&storage(), Preset::Sliced);
    let buffer = |label| rig.pool.buffer(Request::new(16).label(label)).unwrap();
    let (input, output) = (buffer("scores"), buffer("probabilities"));
    let [mut good, mut bad] = [(); 2].map(|()| rig.pool.encoder());
    rig.accumulate(&mut good, 1, &input, &output);
    let incomplete = BindGroup::new(&rig.kernel.layout).buffer(1, &input);
    assert!(matches!(rig.kernel.record(&mut good, &incomplete), Err(Error::InvalidCommand(_))));

    let derived = Kernel::new(&rig.pool, true, true);
    derived.record(&mut bad, &derived.group(1, &input, &output)).unwrap();
    let why = bad.finish().unwrap_err().to_string();
    assert!(why.contains(r#""scores" and "probabilities""#), "{why}");
    assert_eq!(rig.pool.submit([good, bad]).unwrap_err().to_string(), why);
    assert_eq!(rig.pool.read(&output).unwrap(), [0; 16]);
}

#[test]
fn another_pools_buffers_and_encoders_are_refused() {
    let storage = storage();
    let [one, other] = [(); 2].map(|()| Rig::new(&storage, Preset::Auto));
    let buffer = one.filled(&[1; 4]);
    assert_eq!(other.pool.read(&buffer), Err(Error::ForeignHandle));
    assert_eq!(other.pool.encoder().clear(&buffer), Err(Error::ForeignHandle));
    assert!(other.pool.submit([one.pool.encoder()]).unwrap_err().to_string().contains("another"));
}

#[test]
fn raw_commands_are_held_and_ordered_like_the_others() {
    for preset in PRESETS {
        let rig = Rig::new(&storage(), preset);
        drop(rig.filled(&[9; 16]));
        let (source, sum) = (rig.pool.buffer(16).unwrap(), rig.pool.buffer(16).unwrap());
        let mut encoder = rig.pool.encoder();
        rig.accumulate(&mut encoder, 1, &source, &sum);
        let place = encoder.raw_buffer(&source).unwrap();
        let queue = rig.pool.memory().storage().queue();
        queue.write_buffer(place.buffer(), place.offset(), &[10, 0, 0, 0]);
        let (group, offsets) = encoder.raw_bind_group(&rig.kernel.group(2, &source, &sum)).unwrap();
        let mut pass = encoder.raw().begin_compute_pass(&Default::default());
        pass.set_pipeline(&rig.kernel.pipeline);
        pass.set_bind_group(0, &group, &offsets);
        pass.dispatch_workgroups(1, 1, 1);
        drop((pass, source));
        let _other = rig.filled(&[7; 16]);
        rig.pool.submit([encoder]).unwrap();
        assert_eq!(rig.pool.read(&sum).unwrap()[..8], [11 * 3 + 12, 0, 0, 0, 3 + 2, 0, 0, 0]);
    }
}

#[test]
fn threads_that_first_use_one_buffer_together_wipe_none_of_each_others_results() {
    let rig = Rig::new(&storage(), Preset::Auto);
    let source = rig.filled(&[0; 16]);
    for _ in 0..100 {
        let sums = rig.pool.buffer(4 * 256).unwrap();
        let parts = [0, 1, 2, 3].map(|at| sums.slice(at * 256..).unwrap());
        std::thread::scope(|threads| {
            for part in &parts {
                threads.spawn(|| {
                    let mut encoder = rig.pool.encoder();
                    rig.accumulate(&mut encoder, 5, &source, part);
                    rig.pool.submit([encoder]).unwrap();
                });
            }
        });
        assert_eq!(parts.map(|part| block_on(rig.first_word(&part))), [5; 4]);
    }
}

/// Each round has new pages, which wgpu has yet to zero. Under `sliced`, the threads' uniforms share
/// a page, and under every preset their constants do.
#[test]
fn a_write_survives_the_first_submit_that_binds_its_page_with_a_dynamic_offset() {
    let uniform = kind(BufferUsages::UNIFORM | BufferUsages::COPY_DST);
    for preset in [Preset::Auto, Preset::Sliced] {
        let rig = Rig::new(&storage(), preset);
        let (source, start) = (rig.filled(&[0; 16]), Barrier::new(4));
        let add = |addend: u32, sum: &Buffer| {
            let in_buffer = rig.pool.uninitialised(Request::new(16).kind(uniform)).unwrap();
            let group = BindGroup::new(&rig.kernel.layout).buffer(1, &source).buffer(2, sum);
            let mut encoder = rig.pool.encoder();
            start.wait();
            rig.pool.write(&in_buffer, &addend.to_le_bytes()).unwrap();
            rig.kernel.record(&mut encoder, &group.buffer(0, &in_buffer)).unwrap();
            rig.accumulate(&mut encoder, addend, &source, sum);
            rig.pool.submit([encoder]).unwrap();
        };
        for _ in 0..100 {
            let sums = [(); 4].map(|()| rig.filled(&[0; 16]));
            std::thread::scope(|threads| {
                for (addend, sum) in (1..).zip(&sums) {
                    threads.spawn(move || add(addend, sum));
                }
            });
            assert_eq!(sums.map(|sum| block_on(rig.first_word(&sum))), [4, 8, 12, 16], "{preset}");
            rig.pool.trim().unwrap();
        }
    }
}

#[test]
fn a_callback_that_runs_inside_a_submit_may_use_the_pool() {
    let rig = Rig::new(&storage(), Preset::Auto);
    let (buffer, (sender, results)) = (rig.pool.buffer(8).unwrap(), channel());
    let (pool, other) = (rig.pool.clone(), rig.pool.buffer(8).unwrap());
    let write = move || sender.send(pool.write(&other, &[1; 4]).map(|()| other)).unwrap();
    rig.pool.memory().storage().queue().on_submitted_work_done(write);
    assert_eq!(rig.pool.read(&buffer).unwrap(), [0; 8]);
    let other = results.recv().unwrap().unwrap();
    assert_eq!(rig.pool.read(&other).unwrap(), [1, 1, 1, 1, 0, 0, 0, 0]);
}

#[test]
fn the_cache_is_bounded_and_keeps_what_is_in_use() {
    let rig = Rig::new(&storage(), Preset::Auto);
    let (source, sum) = (rig.pool.buffer(MIB).unwrap(), rig.pool.buffer(16).unwrap());
    let mut encoder = rig.pool.encoder();
    let mut look_up = |len| {
        let group = rig.kernel.group(0, &source.slice(..len).unwrap(), &sum);
        encoder.raw_bind_group(&group).unwrap();
    };
    for words in 2..=40_000 {
        look_up(4);
        look_up(4 * words);
    }
    assert_eq!((rig.pool.bind_groups_created(), rig.pool.bind_groups_cached()), (40_000, 1 << 15));
    rig.pool.trim().unwrap();
    assert_eq!(rig.pool.bind_groups_cached(), 0);
}

/// Two threads take turns at their requests, in another order for each pair of steps.
#[test]
fn steps_that_are_recorded_side_by_side_settle_on_buffers_of_their_own() {
    let rig = Rig::new(&storage(), Preset::Auto);
    let step = |turns: Receiver<()>, done: Sender<()>| {
        let request = |()| (rig.pool.buffer(1024).unwrap(), done.send(()).unwrap()).0;
        let buffers: Vec<Buffer> = turns.iter().map(request).collect();
        let mut encoder = rig.pool.encoder();
        buffers.windows(2).for_each(|pair| rig.accumulate(&mut encoder, 1, &pair[0], &pair[1]));
        encoder.finish().map(|()| encoder).unwrap()
    };
    for order in (0u32..256).filter(|order| order.count_ones() == 4) {
        let encoders = std::thread::scope(|threads| {
            let (done, replies) = channel();
            let start = |()| {
                let ((turns, turn), done) = (channel(), done.clone());
                (turns, threads.spawn(move || step(turn, done)))
            };
            let pair = [(); 2].map(start);
            for at in 0..8 {
                pair[(order >> at & 1) as usize].0.send(()).unwrap();
                replies.recv().unwrap();
            }
            pair.map(|(_, thread)| thread).map(|thread| thread.join().unwrap())
        });
        rig.pool.submit(encoders).unwrap();
        assert_eq!(rig.pool.bind_groups_created(), 2 * 3, "{order:08b}");
    }
}

#[test]
fn a_dispatch_never_gets_the_bind_group_of_the_one_before() {
    let rig = Rig::new(&storage(), Preset::Auto);
    let (source, sum) = (rig.pool.buffer(16).unwrap(), rig.pool.buffer(16).unwrap());
    let mut encoder = rig.pool.encoder();
    rig.accumulate(&mut encoder, 1, &source, &sum);
    encoder.dispatch(&rig.kernel.pipeline, &[], [1, 1, 1]).unwrap();
    assert!(matches!(rig.pool.submit([encoder]), Err(Error::InvalidCommand(_))));
}

#[test]
fn a_layout_that_wgpu_refuses_is_an_error() {
    use pagewell_wgpu::wgpu::{
        BindGroupLayoutEntry, BindingType, SamplerBindingType, ShaderStages,
    };

    let ty = BindingType::Sampler(SamplerBindingType::Filtering);
    let entry =
        BindGroupLayoutEntry { binding: 3, visibility: ShaderStages::COMPUTE, ty, count: None };
    let outcome = Rig::new(&storage(), Preset::Auto).pool.layout(&[entry, entry]);
    assert!(matches!(outcome, Err(Error::InvalidCommand(_))), "{outcome:?}");
}
