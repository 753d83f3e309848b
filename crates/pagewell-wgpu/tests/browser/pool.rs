//! The checks of `WgpuPool`. Each runs under every preset.

use pagewell::{Error, Preset, Request};
use pagewell_wgpu::{BindGroup, Buffer};

use crate::kernels::{Kernel, Rig};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn text<T: std::fmt::Debug>(outcome: Result<T, Error>) -> String {
    outcome.unwrap_err().to_string()
}

pub async fn a_reused_buffer_starts_as_zeros(rig: &Rig, _: Preset) {
    let reused = || {
        drop(rig.filled(&[9; 64]));
        rig.pool.buffer(64).unwrap()
    };
    assert_eq!(rig.bytes(&reused()).await, [0; 64]);

    let partly_written = reused();
    rig.pool.write(&partly_written.slice(4..).unwrap(), &[1; 4]).unwrap();
    assert_eq!(rig.bytes(&partly_written).await[..12], [0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0]);

    // The encoder that is recorded second runs first, and its result must survive the other.
    let (source, sum) = (reused(), reused());
    let [mut first, mut second] = [(); 2].map(|()| rig.pool.encoder());
    rig.accumulate(&mut first, 1, &source, &sum);
    rig.accumulate(&mut second, 5, &source, &sum);
    rig.pool.submit([second]).unwrap();
    rig.pool.submit([first]).unwrap();
    assert_eq!(rig.first_word(&sum).await, 5 * 3 + 1);
}

pub async fn copies_work_between_any_two_buffers(rig: &Rig, _: Preset) {
    for len in [0, 3, 4096, 4099] {
        let (from, to) = (rig.filled(&pattern(len)), rig.filled(&vec![255; len]));
        let mut encoder = rig.pool.encoder();
        encoder.copy(&from, &to).unwrap();
        drop(from);
        let _other = rig.filled(&vec![1; len]);
        rig.pool.submit([encoder]).unwrap();
        assert_eq!(rig.bytes(&to).await, pattern(len));
    }
    let (long, short) = (rig.filled(&[1; 8]), rig.filled(&[2; 6]));
    let mut encoder = rig.pool.encoder();
    assert!(matches!(encoder.copy(&long, &short), Err(Error::OutOfBounds { .. })));
    assert!(matches!(encoder.copy(&short, &long), Err(Error::Misaligned { .. })));
}

pub async fn overlapping_slices_are_copied_as_if_through_a_third(rig: &Rig, _: Preset) {
    // It is longer than one piece of a relayed copy.
    let (len, shift) = (9 << 20, 1028);
    for (from, to) in [(0, shift), (shift, 0)] {
        let mut expected = pattern(len + shift);
        let buffer = rig.filled(&expected);
        let slice = |start: usize| buffer.slice(start as u64..(start + len) as u64).unwrap();
        let mut encoder = rig.pool.encoder();
        encoder.copy(&slice(from), &slice(to)).unwrap();
        rig.pool.submit([encoder]).unwrap();
        expected.copy_within(from..from + len, to);
        assert!(rig.bytes(&buffer).await == expected);
    }
}

pub async fn an_input_can_be_written_after_its_commands_are_recorded(rig: &Rig, _: Preset) {
    let jobs = [(); 3].map(|()| {
        let (input, output) = (rig.pool.buffer(16).unwrap(), rig.pool.buffer(16).unwrap());
        let mut encoder = rig.pool.encoder();
        rig.accumulate(&mut encoder, 100, &input, &output);
        encoder.finish().unwrap();
        (encoder, input, output)
    });
    for (value, (encoder, input, output)) in (1u32..).zip(jobs) {
        rig.pool.write(&input, &value.to_le_bytes()).unwrap();
        rig.pool.submit([encoder]).unwrap();
        assert_eq!(rig.first_word(&output).await, 100 + value);
    }
}

pub async fn a_temporary_is_for_its_own_encoder_until_the_submit(rig: &Rig, preset: Preset) {
    let (sum, mut encoder) = (rig.pool.buffer(16).unwrap(), rig.pool.encoder());
    for value in 1..=8u32 {
        let temporary = encoder.temporary(4 << 20).unwrap();
        encoder.write(&temporary, &value.to_le_bytes()).unwrap();
        rig.accumulate(&mut encoder, 0, &temporary, &sum);
    }
    let reserved = rig.pool.memory().totals().bytes_reserved;
    assert!(reserved < 16 << 20 || preset == Preset::Direct, "{reserved}");

    let last = encoder.temporary(16).unwrap();
    encoder.copy(&sum, &last).unwrap();
    assert!(text(rig.pool.write(&last, &[0; 4])).contains("temporary"));
    assert!(text(rig.pool.read_async(&last).await).contains("temporary"));
    assert!(text(rig.pool.encoder().copy(&last, &sum)).contains("temporary"));
    rig.pool.submit([encoder]).unwrap();
    assert_eq!(rig.first_word(&last).await, (1..=8).fold(0, |sum, value| sum * 3 + value));
}

pub async fn a_thousand_constants_share_one_buffer_and_one_bind_group(rig: &Rig, _: Preset) {
    let (source, sum) = (rig.pool.buffer(16).unwrap(), rig.pool.buffer(16).unwrap());
    let (mut expected, mut groups) = (0u32, Vec::new());
    for step in 0..4 {
        let [mut even, mut odd] = [(); 2].map(|()| rig.pool.encoder());
        let addends = |parity| (parity..1000).step_by(2).map(move |at| step * 1000 + at);
        for (a, b) in addends(0).zip(addends(1)) {
            rig.accumulate(&mut even, a, &source, &sum);
            rig.accumulate(&mut odd, b, &source, &sum);
        }
        rig.pool.submit([odd, even]).unwrap();
        expected = addends(1)
            .chain(addends(0))
            .fold(expected, |sum, addend| sum.wrapping_mul(3).wrapping_add(addend));
        groups.push(rig.pool.bind_groups_created());
    }
    assert_eq!(rig.first_word(&sum).await, expected);
    assert!(groups[0] <= 3 && groups[3] == groups[1], "{groups:?}");
    assert_eq!(rig.pool.memory().totals().number_allocs, 3);
}

/// Twenty buffers of three sizes, which are dropped in another order than they were made.
fn step(rig: &Rig, kernel: &Kernel, weights: &Buffer) {
    let size = |at: u64| [64, 700_000, 3 << 20][at as usize % 3];
    let mut live: Vec<Buffer> = (0..20).map(|at| rig.pool.buffer(size(at)).unwrap()).collect();
    let mut encoder = rig.pool.encoder();
    for at in 0..19 {
        let (input, temporary) =
            (live.remove(at * 7 % live.len()), encoder.temporary(512).unwrap());
        encoder.clear(&temporary).unwrap();
        for (source, sum) in [(weights, &input), (&input, &temporary), (&temporary, &live[0])] {
            kernel.record(&mut encoder, &kernel.group(at as u32, source, sum)).unwrap();
        }
    }
    rig.pool.submit([encoder]).unwrap();
}

pub async fn a_step_that_repeats_creates_nothing(rig: &Rig, preset: Preset) {
    let weights = rig.filled(&[1; 16]);
    let made =
        || (rig.pool.bind_groups_created(), rig.pool.memory().usage().activity.pages_created);
    for kernel in [&rig.kernel, &Kernel::new(&rig.pool, false, true)] {
        (0..3).for_each(|_| step(rig, kernel, &weights));
        let before = made();
        (0..6).for_each(|_| step(rig, kernel, &weights));
        assert_eq!(made() == before, preset != Preset::Direct, "{preset}: {before:?}");
    }
    assert_eq!(rig.first_word(&weights).await, 0x0101_0101);
}

pub async fn the_cache_keeps_no_memory_and_forgets_released_pages(rig: &Rig, _: Preset) {
    let (source, sum) = (rig.pool.buffer(40 << 20).unwrap(), rig.filled(&[0; 16]));
    let group = rig.kernel.group(7, &source, &sum);
    drop(source);
    let mut encoder = rig.pool.encoder();
    rig.kernel.record(&mut encoder, &group).unwrap();
    rig.pool.submit([encoder]).unwrap();
    assert_eq!((rig.first_word(&sum).await, rig.pool.bind_groups_cached()), (7, 1));
    drop(group);
    rig.pool.memory().trim_async().await.unwrap();
    assert!(rig.pool.memory().totals().bytes_reserved < 1 << 20);
    assert_eq!(rig.pool.bind_groups_cached(), 0);
}

pub async fn a_conflict_of_bindings_names_both_labels(rig: &Rig, preset: Preset) {
    let buffer = |label| rig.pool.buffer(Request::new(16).label(label)).unwrap();
    let (input, output) = (buffer("scores"), buffer("probabilities"));
    let (kernel, mut encoder) = (Kernel::new(&rig.pool, true, false), rig.pool.encoder());
    let outcome = kernel.record(&mut encoder, &kernel.group(2, &input, &output));
    if preset == Preset::Sliced {
        let why = text(outcome);
        assert!(why.contains(r#""scores" read-only and "probabilities" writable"#), "{why}");
        rig.accumulate(&mut encoder, 2, &input, &output);
    }
    let why = text(kernel.record(&mut encoder, &kernel.group(2, &output, &output)));
    assert!(why.contains(r#""probabilities" both read-only and writable"#), "{why}");
    rig.pool.submit([encoder]).unwrap();
    assert_eq!(rig.first_word(&output).await, 2);
}

pub async fn a_binding_that_the_device_cannot_make_is_an_error(rig: &Rig, _: Preset) {
    let (buffer, sum) = (rig.pool.buffer(1024).unwrap(), rig.pool.buffer(16).unwrap());
    let mut encoder = rig.pool.encoder();
    let misaligned = rig.kernel.group(0, &buffer.slice(4..).unwrap(), &sum);
    assert!(matches!(rig.kernel.record(&mut encoder, &misaligned), Err(Error::Misaligned { .. })));
    for (end, why) in [(256, "empty slice"), (262, "misaligned")] {
        let writable = rig.kernel.group(0, &sum, &buffer.slice(256..end).unwrap());
        assert!(text(rig.kernel.record(&mut encoder, &writable)).contains(why));
    }
    let long = BindGroup::new(&rig.kernel.layout).constants(0, &[0; 20_000]);
    assert!(text(rig.kernel.record(&mut encoder, &long)).contains("20000 bytes of constants"));
    rig.accumulate(&mut encoder, 4, &buffer.slice(256..).unwrap(), &sum);
    rig.pool.submit([encoder]).unwrap();
    assert_eq!(rig.first_word(&sum).await, 4);
}

pub async fn a_read_gives_the_bytes_as_of_the_call(rig: &Rig, _: Preset) {
    let buffer = rig.filled(&pattern(11));
    let read = rig.pool.read_async(&buffer.slice(3..10).unwrap());
    rig.pool.write(&buffer, &[0; 11]).unwrap();
    assert_eq!(rig.bytes(&buffer).await, [0; 11]);
    assert_eq!(read.await.unwrap(), pattern(11)[3..10]);
    assert_eq!(rig.bytes(&rig.pool.buffer_async(0).await.unwrap()).await, [0; 0]);
}
