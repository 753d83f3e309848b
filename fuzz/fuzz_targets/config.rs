//! The configuration parsers. What they accept must survive being written out, and must either
//! serve requests or be refused with an error.

#![no_main]

use pagewell::storage::{Limits, SimStorage};
use pagewell::{ByteSize, Error, MemoryConfiguration, MemoryManagement};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(ByteSize(size)) = text.parse() {
        assert_eq!(size.to_string().parse(), Ok(ByteSize(size)));
    }
    let toml = MemoryConfiguration::from_toml(&text);
    match &toml {
        Ok(config) => {
            let written = config.to_toml();
            assert_eq!(MemoryConfiguration::from_toml(&written).unwrap().to_toml(), written);
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
    let configs = [toml.ok(), serde_json::from_slice(bytes).ok(), postcard::from_bytes(bytes).ok()];
    configs.into_iter().flatten().for_each(serve);
});

fn serve(config: MemoryConfiguration) {
    // A recording would write to whatever path the input names.
    if format!("{config:?}").contains("\"record\"") {
        return;
    }
    let limits = Limits::new(4096, 8 << 20).with_capacity(16 << 20).with_mapping(1 << 20);
    let device = SimStorage::with_limits(limits);
    match MemoryManagement::new(device.clone(), config) {
        Ok(memory) => {
            let mut kept = Vec::new();
            for size in [0, 5000, 1 << 20, 5000, 3 << 20, 9 << 20, 1, u64::MAX] {
                match memory.reserve(size) {
                    Ok(handle) => kept.extend((size % 2 == 0).then_some(handle)),
                    Err(Error::TooLarge { .. } | Error::OutOfMemory(_)) => {}
                    Err(error) => panic!("{error}"),
                }
            }
            memory.validate().unwrap();
        }
        Err(error) => assert!(matches!(error, Error::Config(_)), "{error}"),
    }
    assert_eq!((device.stats().bytes_reserved, device.violations()), (0, Vec::new()));
}
