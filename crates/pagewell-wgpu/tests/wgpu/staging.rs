//! Uploads and read-back.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake};

use pagewell::{Error, Preset, Request};
use pagewell_wgpu::wgpu::BufferUsages;
use pagewell_wgpu::{Staging, kind};

use crate::gpu::{Gpu, MIB};

fn pattern(len: u64) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn case_26_unsubmitted_uploads_stay_within_the_limit() {
    let gpu = Gpu::new(Preset::Auto);
    let staging = Staging::new(gpu.memory.storage(), 128 * MIB).unwrap();
    let (target, data) = (gpu.memory.reserve(50 * MIB).unwrap(), vec![6; 50 * MIB as usize]);
    let (mut encoder, scope) = gpu.encoder();
    let outcomes: Vec<_> =
        (0..14).map(|_| staging.upload(&mut encoder, &scope, &target, 0, &data)).collect();
    assert!(outcomes[..2].iter().all(Result::is_ok));
    assert!(outcomes[2..].iter().all(|outcome| {
        outcome.as_ref().is_err_and(|error| error.to_string().contains("encoders are submitted"))
    }));
    gpu.queue.submit([encoder.finish()]);
    scope.submitted();
    (0..14).for_each(|_| staging.write(&target, 0, &data).unwrap());
    assert!(staging.usage().total.peak_bytes_reserved <= 128 * MIB);
    assert!(gpu.bytes(&target) == data);
}

#[test]
fn transfers_larger_than_the_limit_go_in_pieces() {
    let gpu = Gpu::new(Preset::Sliced);
    let staging = Staging::new(gpu.memory.storage(), 64 << 10).unwrap();
    let (handle, data) = (gpu.memory.reserve(MIB + 3).unwrap(), pattern(MIB + 3));
    staging.write(&handle, 0, &data).unwrap();
    let mut back = vec![0; data.len() - 5];
    staging.read(&handle, 5, &mut back).unwrap();
    assert!(back == data[5..]);
    assert!(staging.usage().total.hits > 100);
}

/// Runs a future, polling it only when it has been woken.
fn drive<T>(gpu: &Gpu, future: impl Future<Output = T>) -> T {
    struct Woken(AtomicBool);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    let (woken, mut future) = (Arc::new(Woken(AtomicBool::new(false))), pin!(future));
    loop {
        if let Poll::Ready(value) =
            future.as_mut().poll(&mut Context::from_waker(&woken.clone().into()))
        {
            return value;
        }
        gpu.finish();
        assert!(woken.0.swap(false, Ordering::SeqCst), "the future would hang");
    }
}

#[test]
fn async_transfers_never_wait_and_are_woken() {
    let gpu = Gpu::new(Preset::Auto);
    let staging = Staging::new(gpu.memory.storage(), 64 << 10).unwrap();
    let (handle, data) = (gpu.memory.reserve(MIB).unwrap(), pattern(MIB));
    let mut back = vec![0; data.len()];
    drive(&gpu, staging.write_async(&handle, 0, &data)).unwrap();
    drive(&gpu, staging.read_async(&handle, 0, &mut back)).unwrap();
    assert!(back == data);
    assert_eq!(staging.usage().activity.host_waits, 0);
}

#[test]
fn wrong_transfers_are_errors_and_change_nothing() {
    let gpu = Gpu::new(Preset::Auto);
    let handle = gpu.filled(16, 1);
    assert!(matches!(gpu.staging.write(&handle, 8, &[0; 12]), Err(Error::OutOfBounds { .. })));
    assert!(matches!(
        gpu.staging.write(&handle, 2, &[0; 4]),
        Err(Error::Misaligned { offset: 2, .. })
    ));
    assert!(matches!(
        gpu.staging.write(&handle, 0, &[0; 3]),
        Err(Error::Misaligned { offset: 3, .. })
    ));
    assert!(matches!(
        gpu.staging.read(&handle, u64::MAX, &mut [0]),
        Err(Error::OutOfBounds { .. })
    ));
    let (mut encoder, scope) = gpu.encoder();
    let early = gpu.staging.read_back(&mut encoder, &scope, &handle, 0, 16).unwrap();
    let empty = gpu.staging.read_back(&mut encoder, &scope, &handle, 16, 0).unwrap();
    assert!(
        matches!(early.wait(), Err(Error::InvalidState(why)) if why.contains("not been submitted"))
    );
    assert!(matches!(gpu.staging.write(&handle, 0, &[0; 4]), Err(Error::InvalidState(_))));
    gpu.queue.submit([encoder.finish()]);
    assert_eq!(empty.wait().unwrap(), []);
    assert_eq!(gpu.bytes(&handle), [1; 16]);
}

#[test]
fn a_kind_that_cannot_be_copied_is_refused_and_the_encoder_stays_valid() {
    let gpu = Gpu::new(Preset::Auto);
    let sealed =
        gpu.memory.reserve_with(Request::new(16).kind(kind(BufferUsages::STORAGE))).unwrap();
    let (mut encoder, scope) = gpu.encoder();
    let upload = gpu.staging.upload(&mut encoder, &scope, &sealed, 0, &[0; 16]);
    assert!(matches!(upload, Err(Error::InvalidState(why)) if why.contains("COPY_DST")));
    let read_back = gpu.staging.read_back(&mut encoder, &scope, &sealed, 0, 16);
    assert!(matches!(read_back, Err(Error::InvalidState(why)) if why.contains("COPY_SRC")));
    gpu.queue.submit([encoder.finish()]);
}

#[test]
fn threads_that_share_a_full_staging_pool_wait_their_turn() {
    let gpu = Gpu::new(Preset::Auto);
    let (memory, data) = (&gpu.memory, pattern(MIB));
    let staging = Staging::new(memory.storage(), 64 << 10).unwrap();
    let round_trip = || {
        let (handle, mut back) = (memory.reserve(MIB).unwrap(), vec![0; data.len()]);
        staging.write(&handle, 0, &data).unwrap();
        staging.read(&handle, 0, &mut back).unwrap();
        assert!(back == data);
    };
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(round_trip))));
    assert!(staging.usage().total.peak_bytes_reserved <= 64 << 10);
}
