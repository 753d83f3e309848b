//! A long random search: `cargo run --release -p pagewell-testkit --example search -- SEED SEQUENCES`.

use pagewell::{MemoryConfiguration, Preset};
use pagewell_testkit::Search;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut numbers = std::env::args().skip(1);
    let seed = numbers.next().map_or(Ok(1), |text| text.parse())?;
    let sequences = numbers.next().map_or(Ok(10_000), |text| text.parse())?;
    let search = Search::new().seed(seed).sequences(sequences);
    let faults = search.clone().sequences(sequences / 50).operations(50).with_every_fault();
    let long = search.clone().config(Preset::Virtual).sequences(sequences / 4).operations(1000);
    let spills = search.clone().config(MemoryConfiguration::new().spill(64 << 20));
    let spills = spills.sequences(sequences / 4).operations(400);
    let mut failed = false;
    for (name, search) in
        [("any configuration", search), ("virtual", long), ("spills", spills), ("faults", faults)]
    {
        match search.run() {
            Ok(reach) => println!("{name}: {reach}"),
            Err(failure) => {
                println!("{name}: {failure}");
                failed = true;
            }
        }
    }
    if failed { Err("a search failed".into()) } else { Ok(()) }
}
