//! Memory that unsubmitted encoders use.

use pagewell::{Error, MemoryConfiguration, Preset};
use pagewell_wgpu::wgpu;

use crate::gpu::{Gpu, MIB, PRESETS};

#[test]
fn case_24_our_upload_keeps_its_place_in_the_encoder() {
    for preset in PRESETS {
        let gpu = Gpu::new(preset);
        let (mut encoder, scope) = gpu.encoder();
        let old = scope.reserve(&gpu.memory, 4096).unwrap();
        let place = (old.bind().page_id(), old.bind().offset());
        gpu.staging.upload(&mut encoder, &scope, &old, 0, &[7; 4096]).unwrap();
        let read = gpu.staging.read_back(&mut encoder, &scope, &old, 0, 4096).unwrap();
        drop(old);
        let new = scope.reserve(&gpu.memory, 4096).unwrap();
        assert_eq!(
            place == (new.bind().page_id(), new.bind().offset()),
            preset != Preset::Direct,
            "the encoder reuses its own memory"
        );
        assert!(matches!(gpu.memory.write(&new, 0, &[9; 4096]), Err(Error::InvalidState(_))));
        gpu.staging.upload(&mut encoder, &scope, &new, 0, &[9; 4096]).unwrap();
        gpu.queue.submit([encoder.finish()]);
        assert_eq!(read.wait().unwrap(), [7; 4096], "{preset}");
        assert_eq!(gpu.bytes(&new), [9; 4096], "{preset}");
    }
}

/// What an encoder reads from a buffer of sevens that is dropped, while `overwrite` puts nines in
/// the next allocation before that encoder is submitted.
fn read_under_reuse(
    preset: Preset,
    protected: bool,
    overwrite: impl Fn(&Gpu, &pagewell_wgpu::WgpuHandle),
) -> Vec<u8> {
    let gpu = Gpu::new(preset);
    let old = gpu.filled(4096, 7);
    let (mut encoder, scope) = gpu.encoder();
    let read = gpu.staging.read_back(&mut encoder, &scope, &old, 0, 4096).unwrap();
    if !protected {
        scope.submitted();
    }
    drop(old);
    let new = gpu.memory.reserve(4096).unwrap();
    overwrite(&gpu, &new);
    gpu.queue.submit([encoder.finish()]);
    assert_eq!(gpu.bytes(&new), [9; 4096]);
    read.wait().unwrap()
}

#[test]
fn case_24_the_callers_write_buffer_overtakes_nothing() {
    let write = |gpu: &Gpu, new: &pagewell_wgpu::WgpuHandle| {
        gpu.queue.write_buffer(new.bind().resource(), new.bind().offset(), &[9; 4096])
    };
    for preset in PRESETS {
        assert_eq!(read_under_reuse(preset, true, write), [7; 4096], "{preset}");
    }
    assert_eq!(
        read_under_reuse(Preset::Auto, false, write),
        [9; 4096],
        "without the hold, the race shows"
    );
}

#[test]
fn case_32_encoders_can_be_submitted_in_any_order() {
    let second_encoder = |gpu: &Gpu, new: &pagewell_wgpu::WgpuHandle| {
        let (mut encoder, scope) = gpu.encoder();
        gpu.staging.upload(&mut encoder, &scope, new, 0, &[9; 4096]).unwrap();
        let temporary = scope.reserve(&gpu.memory, 4096).unwrap();
        gpu.staging.upload(&mut encoder, &scope, &temporary, 0, &[9; 4096]).unwrap();
        gpu.queue.submit([encoder.finish()]);
        scope.submitted();
    };
    for preset in PRESETS {
        assert_eq!(read_under_reuse(preset, true, second_encoder), [7; 4096], "{preset}");
    }
    assert_eq!(
        read_under_reuse(Preset::Auto, false, second_encoder),
        [9; 4096],
        "without the hold, the race shows"
    );
}

#[test]
fn case_25_fresh_allocations_bind_as_read_and_read_write() {
    let gpu = Gpu::new(MemoryConfiguration::default());
    let (input, output) = (gpu.filled(4096, 3), gpu.filled(4096, 0));
    let (mut encoder, scope) = gpu.encoder();
    let shader = "@group(0) @binding(0) var<storage, read> a: array<u32>;
        @group(0) @binding(1) var<storage, read_write> b: array<u32>;
        @compute @workgroup_size(1) fn main() { b[1023] = a[0]; }";
    gpu.dispatch(
        &mut encoder,
        shader,
        &[
            scope.bind(&input).unwrap().binding_resource(),
            scope.bind(&output).unwrap().binding_resource(),
        ],
    );
    gpu.queue.submit([encoder.finish()]);
    scope.submitted();
    assert_eq!(gpu.bytes(&output)[4088..], [0, 0, 0, 0, 3, 3, 3, 3]);
}

#[test]
fn case_11_and_31_a_binding_shows_the_requested_range_and_no_neighbour() {
    let shader = "@group(0) @binding(0) var<storage, read_write> a: array<u32>;
        @group(0) @binding(1) var<storage, read_write> words: array<u32>;
        @compute @workgroup_size(1) fn main() {
            words[0] = arrayLength(&a);
            for (var i = 0u; i < arrayLength(&a); i++) { a[i] = 0u; }
        }";
    for preset in PRESETS {
        let gpu = Gpu::new(preset);
        for (size, words) in [(0, 1u32), (1, 1), (3, 1), (4000, 1000)] {
            let (before, handle, after) =
                (gpu.filled(256, 5), gpu.filled(size, 1), gpu.filled(256, 5));
            let count = gpu.filled(4, 0);
            let (mut encoder, scope) = gpu.encoder();
            for binding in [
                scope.bind_slice(&before.slice(256..).unwrap()).unwrap(),
                scope.bind(&handle).unwrap(),
            ] {
                gpu.dispatch(
                    &mut encoder,
                    shader,
                    &[binding.binding_resource(), scope.bind(&count).unwrap().binding_resource()],
                );
            }
            gpu.queue.submit([encoder.finish()]);
            scope.submitted();
            assert_eq!(gpu.bytes(&count), words.to_le_bytes());
            assert_eq!(
                (gpu.bytes(&handle), gpu.bytes(&after)),
                (vec![0; size as usize], vec![5; 256]),
                "{preset}"
            );
        }
    }
}

#[test]
fn case_27_a_dropped_encoder_frees_what_it_used() {
    for preset in PRESETS {
        let gpu = Gpu::new(preset);
        let (mut encoder, scope) = gpu.encoder();
        let handle = gpu.memory.reserve(MIB).unwrap();
        gpu.staging.upload(&mut encoder, &scope, &handle, 0, &[1; 4096]).unwrap();
        let read = gpu.staging.read_back(&mut encoder, &scope, &handle, 0, 4096).unwrap();
        drop(handle);
        gpu.memory.trim().unwrap();
        assert!(gpu.memory.usage().total.bytes_pending >= MIB);
        drop(encoder);
        assert!(matches!(read.wait(), Err(Error::InvalidState(why)) if why.contains("dropped")));
        gpu.finish();
        gpu.memory.trim().unwrap();
        assert_eq!(
            (gpu.memory.usage().total.bytes_reserved, gpu.staging.usage().total.number_allocs),
            (0, 0),
            "{preset}"
        );
        // The upload buffer is usable again.
        let handle = gpu.filled(4096, 0);
        gpu.staging.write(&handle, 0, &[2; 4096]).unwrap();
        assert_eq!(gpu.bytes(&handle), [2; 4096]);
    }
}

#[test]
fn a_submit_that_is_not_announced_is_waited_for_under_pressure() {
    for preset in PRESETS {
        let gpu = Gpu::new(MemoryConfiguration::from(preset).limit(20 * MIB));
        for _ in 0..10 {
            let (mut encoder, scope) = gpu.encoder();
            let binding = scope.bind(&gpu.memory.reserve(16 * MIB).unwrap()).unwrap();
            encoder.clear_buffer(binding.buffer(), binding.offset(), Some(binding.size()));
            assert!(
                matches!(gpu.memory.reserve(16 * MIB), Err(Error::OutOfMemory(report)) if report.bytes_pending >= 16 * MIB)
            );
            gpu.queue.submit([encoder.finish()]);
        }
    }
}

#[test]
fn a_temporary_of_one_encoder_is_refused_to_another() {
    let gpu = Gpu::new(Preset::Auto);
    let ((first, first_scope), (_second, second_scope)) = (gpu.encoder(), gpu.encoder());
    let temporary = first_scope.reserve(&gpu.memory, 64).unwrap();
    assert!(matches!(second_scope.bind(&temporary), Err(Error::InvalidState(_))));
    gpu.queue.submit([first.finish()]);
    first_scope.submitted();
    assert!(second_scope.bind(&temporary).is_ok());
    assert!(matches!(
        second_scope.bind_slice(&temporary.slice(4..).unwrap()),
        Err(Error::Misaligned { .. })
    ));
}

#[test]
fn an_encoder_can_be_submitted_after_its_manager_is_gone() {
    let Gpu { device, queue, memory, staging } = Gpu::new(Preset::Auto);
    let mut encoder = device.create_command_encoder(&wgpu::CommandEncoderDescriptor::default());
    let scope = pagewell_wgpu::EncoderScope::new(&encoder);
    let handle = memory.reserve(256).unwrap();
    staging.upload(&mut encoder, &scope, &handle, 0, &[4; 256]).unwrap();
    let read = staging.read_back(&mut encoder, &scope, &handle, 0, 256).unwrap();
    drop((handle, memory, staging));
    queue.submit([encoder.finish()]);
    assert_eq!(read.wait().unwrap(), [4; 256]);
}
