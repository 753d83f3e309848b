//! The suites that every storage must pass.

use pagewell_cuda::{CudaStorage, PINNED};
use pagewell_testkit::{CaseSuite, StorageSuite};

#[test]
fn the_storage_suite_passes_for_both_kinds() {
    let gpu = gpu!();
    let suite = || {
        StorageSuite::new(CudaStorage::new(&gpu.context).unwrap())
            .second_stream(gpu.stream().into())
    };
    suite().run().unwrap();
    suite().kind(PINNED).run().unwrap();
}

#[test]
fn whole_card_cases_1_to_21_pass_on_every_preset() {
    let gpu = gpu!();
    let (context, storage) = (gpu.context.clone(), CudaStorage::new(&gpu.context).unwrap());
    CaseSuite::new(storage)
        .budget(gpu.free_bytes() / 4 * 3)
        .streams(move || context.new_stream().unwrap().into())
        .run()
        .unwrap();
}
