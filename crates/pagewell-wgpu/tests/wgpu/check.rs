//! The check mode on wgpu: programs with a bug, and correct ones that come close to one.

use std::sync::mpsc::channel;

use pagewell::MemoryConfiguration;
use pagewell::check::Fault;
use pagewell_wgpu::{BindGroup, Buffer, Contents, PooledBuffer, WgpuBinding, reserve_zeroed};
use pollster::block_on;

use crate::gpu::{MIB, PRESETS, storage};
use crate::kernels::Rig;

type Brief = (Fault, Option<i64>, u64);

/// Runs `program` under every preset, and compares all that is found, up to the pool's drop.
fn finds(expected: &[Brief], program: impl Fn(&Rig)) {
    let storage = storage();
    for preset in PRESETS {
        let rig = Rig::new(&storage, MemoryConfiguration::from(preset).check(true));
        let (sender, found) = channel();
        rig.pool.memory().on_finding(move |it| _ = sender.send((it.fault, it.offset, it.size)));
        program(&rig);
        drop(rig);
        assert_eq!(found.try_iter().collect::<Vec<_>>(), expected, "{preset}");
    }
}

/// Where a buffer lies, as a program would keep it past the buffer's life.
fn place(rig: &Rig, buffer: &Buffer) -> WgpuBinding {
    rig.pool.encoder().raw_buffer(buffer).unwrap()
}

fn write_word(rig: &Rig, place: &WgpuBinding, offset: i64) {
    let queue = rig.pool.memory().storage().queue();
    queue.write_buffer(place.buffer(), place.offset().wrapping_add_signed(offset), &[0; 4]);
    queue.submit([]);
}

#[test]
fn a_kernel_that_relies_on_zeros_reads_nan_unless_it_asked_for_them() {
    finds(&[], |rig| {
        let mut encoder = rig.pool.encoder();
        let sources = [rig.pool.uninitialised(16), encoder.temporary(16), rig.pool.buffer(16)];
        let sums = sources.map(|source| {
            let sum = rig.pool.buffer(16).unwrap();
            rig.accumulate(&mut encoder, 0, &source.unwrap(), &sum);
            sum
        });
        rig.pool.submit([encoder]).unwrap();
        let [plain, temporary, zeroed] =
            sums.map(|it| f32::from_bits(block_on(rig.first_word(&it))));
        assert!(plain.is_nan() && temporary.is_nan() && zeroed == 0.0);
    });
}

#[test]
fn a_clear_that_is_one_element_too_long_is_found() {
    finds(&[(Fault::Overrun, Some(1024), 1024)], |rig| {
        let mut encoder = rig.pool.encoder();
        let to = encoder.raw_buffer(&rig.pool.buffer(1024).unwrap()).unwrap();
        encoder.raw().clear_buffer(to.buffer(), to.offset(), Some(1028));
        rig.pool.submit([encoder]).unwrap();
    });
}

#[test]
fn a_write_before_the_start_is_found_on_demand() {
    finds(&[(Fault::Underrun, Some(-4), 64)], |rig| {
        let buffer = rig.pool.buffer(64).unwrap();
        write_word(rig, &place(rig, &buffer), -4);
        assert_eq!(rig.pool.memory().check(), Ok(1));
    });
}

#[test]
fn a_late_write_deep_in_a_large_freed_buffer_is_found() {
    const AT: i64 = 9 << 20;
    finds(&[(Fault::WriteAfterFree, Some(AT), 10 * MIB)], |rig| {
        let stale = place(rig, &rig.pool.buffer(10 * MIB).unwrap());
        rig.pool.memory().check().unwrap();
        write_word(rig, &stale, AT);
    });
}

#[test]
fn a_cached_bind_group_reads_nan_and_its_write_is_found() {
    finds(&[(Fault::WriteAfterFree, Some(0), 16)], |rig| {
        let [freed_source, freed_sum, source, sum] = [(); 4].map(|()| rig.filled(&[0; 16]));
        let mut encoder = rig.pool.encoder();
        let cached = [(&freed_source, &sum), (&source, &freed_sum)].map(|(source, sum)| {
            let group = BindGroup::new(&rig.kernel.layout).buffer(1, source).buffer(2, sum);
            encoder.raw_bind_group(&group.constants(0, &[0; 4])).unwrap()
        });
        encoder.raw();
        rig.pool.submit([encoder]).unwrap();
        drop((freed_source, freed_sum));
        rig.pool.memory().check().unwrap();

        let mut encoder = rig.pool.encoder();
        let mut pass = encoder.raw().begin_compute_pass(&Default::default());
        pass.set_pipeline(&rig.kernel.pipeline);
        for (group, offsets) in &cached {
            pass.set_bind_group(0, group, offsets);
            pass.dispatch_workgroups(1, 1, 1);
        }
        drop(pass);
        rig.pool.submit([encoder]).unwrap();
        assert!(f32::from_bits(block_on(rig.first_word(&sum))).is_nan());
    });
}

#[test]
fn a_leak_and_a_forgotten_encoder_are_listed() {
    finds(&[(Fault::Leak, None, 100), (Fault::HeldByScope, None, 200)], |rig| {
        let scope = pagewell::Scope::new();
        rig.pool.memory().reserve(200).unwrap().use_in(&scope).unwrap();
        std::mem::forget((scope, rig.pool.buffer(100).unwrap()));
    });
}

#[test]
fn odd_lengths_zeros_and_a_buffer_that_outlives_its_drop_give_no_finding() {
    finds(&[], |rig| {
        let memory = rig.pool.memory();
        assert_eq!(rig.pool.read(&rig.filled(&[5; 13])).unwrap(), [5; 13]);
        let mut bytes = [1; 13];
        memory.read(&reserve_zeroed(memory, 13).unwrap(), 0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 13]);

        reserve_zeroed(memory, 0).unwrap();

        let recycled = PooledBuffer::recycled(memory, 16, Contents::Zeros);
        for from in [PooledBuffer::new(memory, 16).unwrap(), recycled.unwrap()] {
            let to = rig.pool.buffer(pagewell::Request::new(16).unpooled()).unwrap();
            rig.pool.write(&to, &[9; 16]).unwrap();
            let mut encoder = rig.pool.encoder();
            let target = encoder.raw_buffer(&to).unwrap();
            encoder.raw().copy_buffer_to_buffer(
                from.buffer(),
                from.offset(),
                target.buffer(),
                target.offset(),
                16,
            );
            drop(from);
            memory.check().unwrap();
            rig.pool.submit([encoder]).unwrap();
            assert_eq!(rig.pool.read(&to).unwrap(), [0; 16]);
        }
    });
}
