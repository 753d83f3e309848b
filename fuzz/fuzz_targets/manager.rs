//! The whole manager: any configuration, with streams, encoders, graphs and faults.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pagewell_fuzz::run(&pagewell_testkit::Sequence::from_bytes(bytes));
});
