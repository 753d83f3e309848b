//! Random sequences, with proptest.

use std::cell::Cell;

use pagewell::MemoryConfiguration;
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use crate::failure::{Checked, Failure, ensure};
use crate::reach::Reach;
use crate::sequence::decode::{HEADER, WORD};
use crate::sequence::device::DEVICES;
use crate::sequence::{Sequence, devices_for};

/// Runs random [`Sequence`]s against the shadow model. Each sequence runs twice, to check that both
/// runs place every allocation alike. The same seed gives the same sequences, and a failing
/// sequence is shrunk to a short one.
///
/// ```
/// use pagewell::Preset;
/// use pagewell_testkit::Search;
///
/// let reach = Search::new().config(Preset::Virtual).sequences(16).run()?;
/// assert!(reach.stitches > 0);
/// # Ok::<(), pagewell_testkit::Failure>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Search {
    config: Option<MemoryConfiguration>,
    seed: u64,
    sequences: u32,
    operations: usize,
    every_fault: bool,
}

impl Search {
    /// A search of 64 sequences of up to 250 operations, each under a random configuration.
    pub fn new() -> Self {
        Self { config: None, seed: 0, sequences: 64, operations: 250, every_fault: false }
    }

    /// Runs every sequence under this configuration.
    pub fn config(self, config: impl Into<MemoryConfiguration>) -> Self {
        Self { config: Some(config.into()), ..self }
    }

    /// Sets the seed that the sequences are drawn from. The default is zero.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how many sequences are run.
    pub fn sequences(self, sequences: u32) -> Self {
        Self { sequences, ..self }
    }

    /// Sets the most operations in a sequence.
    pub fn operations(self, operations: usize) -> Self {
        Self { operations, ..self }
    }

    /// Runs each sequence [with every fault](Sequence::run_with_every_fault). The time grows with
    /// the square of the operations.
    pub fn with_every_fault(self) -> Self {
        Self { every_fault: true, ..self }
    }

    /// Runs the search, up to the first failure.
    pub fn run(&self) -> Result<Reach, Failure> {
        let devices = self.config.as_ref().map_or(Ok(DEVICES.to_vec()), devices_for)?;
        let bytes = (any::<[u8; HEADER]>(), vec(any::<[u8; WORD]>(), 0..=self.operations));
        let sequences = bytes.prop_map(|(header, words)| {
            let sequence = Sequence::decode(&[&header, words.as_flattened()].concat(), &devices);
            self.config.iter().cloned().fold(sequence, Sequence::config)
        });
        let mut runner = TestRunner::new(Config {
            cases: self.sequences,
            rng_seed: RngSeed::Fixed(self.seed),
            failure_persistence: None,
            max_shrink_iters: 2000,
            ..Config::default()
        });
        let total = Cell::new(Reach::default());
        let outcome = runner.run(&sequences, |sequence| {
            let mut reach = total.get();
            reach += self.check(&sequence).map_err(|why| TestCaseError::fail(why.to_string()))?;
            total.set(reach);
            Ok(())
        });
        match outcome {
            Ok(()) => Ok(total.get()),
            Err(TestError::Fail(why, sequence)) => Err(self.prune(sequence, Failure::new(why))),
            Err(aborted) => Err(Failure::new(aborted)),
        }
    }

    fn check(&self, sequence: &Sequence) -> Checked<Reach> {
        if self.every_fault {
            return sequence.run_with_every_fault();
        }
        let (first, second) = (sequence.run()?, sequence.run()?);
        ensure!(first == second, "two runs of one sequence placed differently:\n{sequence:?}");
        Ok(first)
    }

    /// Removes operations for as long as the sequence still fails. Proptest's own shrinking tries
    /// to remove each operation only once, but removing one operation often makes another
    /// removable.
    fn prune(&self, mut sequence: Sequence, mut why: Failure) -> Failure {
        loop {
            let before = sequence.ops.len();
            for width in [2, 1] {
                let mut at = 0;
                while at + width <= sequence.ops.len() {
                    let mut shorter = sequence.clone();
                    shorter.ops.drain(at..at + width);
                    match self.check(&shorter) {
                        Err(failure) => {
                            sequence = shorter;
                            why = failure;
                        }
                        Ok(_) => at += 1,
                    }
                }
            }
            if sequence.ops.len() == before {
                return why;
            }
        }
    }
}

impl Default for Search {
    fn default() -> Self {
        Self::new()
    }
}
