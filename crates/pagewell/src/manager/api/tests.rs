//! Which requests take the fast path. From outside, only their speed would show it.

use core::time::Duration;

use super::MemoryManagement;
use crate::config::Period;
use crate::storage::{SimStorage, SimStream};
use crate::{MemoryConfiguration, Preset, Request};

fn warm(config: impl Into<MemoryConfiguration>) -> MemoryManagement<SimStorage> {
    let memory = MemoryManagement::new(SimStorage::new(), config).unwrap();
    drop([(); 2].map(|()| memory.reserve(4096).unwrap()));
    memory
}

fn is_fast(memory: &MemoryManagement<SimStorage>) -> bool {
    memory.hit(&Request::new(4096)).is_some()
}

#[test]
fn a_plain_request_is_fast_on_every_pooling_preset_and_stream() {
    for &preset in Preset::ALL {
        let memory = warm(preset);
        assert_eq!(is_fast(&memory), preset != Preset::Direct);
        let request = Request::new(4096).on(memory.register_stream(SimStream::new(1)).unwrap());
        drop(memory.reserve_with(request));
        let requests = [request, request.align(256), request.align(512), request.label("a")];
        let pooled = preset != Preset::Direct;
        assert_eq!(requests.map(|it| memory.hit(&it).is_some()), [pooled, pooled, false, false]);
    }
}

#[test]
fn the_fast_path_opens_again_after_a_lock_a_capture_or_a_sleep() {
    let memory = warm(Preset::Auto);
    let (live, mut lock) = (memory.reserve(4096).unwrap(), memory.lock());
    lock.add(&live).unwrap();
    assert!(!is_fast(&memory));
    drop(lock);
    assert!(is_fast(&memory));
    let capture = memory.begin_capture(&[crate::StreamId::DEFAULT]).unwrap();
    assert!(!is_fast(&memory));
    drop(capture);
    assert!(is_fast(&memory));
    // SAFETY: the simulated device has no real memory.
    unsafe { memory.sleep(|_, _| false) }.unwrap();
    assert!(!is_fast(&memory));
    memory.wake().unwrap();
    assert!(is_fast(&memory));
}

#[test]
fn cleanup_closes_the_fast_path_for_one_request_in_its_period_or_in_sixteen() {
    for (period, slow) in [(Period::Reserves(40), 4), (Period::Time(Duration::from_secs(999)), 10)]
    {
        let memory = warm(MemoryConfiguration::new().cleanup(period));
        let slowly = |_| (!is_fast(&memory)).then(|| drop(memory.reserve(4096)));
        assert_eq!((0..160).filter_map(slowly).count(), slow, "{period:?}");
    }
}
