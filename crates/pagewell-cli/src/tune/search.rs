//! Coordinate descent from each type of pool. The result does not depend on time or threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use indicatif::ProgressBar;
use pagewell::{Error, MemoryConfiguration};

use super::score::{Goal, Score};
use super::space::{AXES, Candidate, Space};

/// How many times each axis is tried. Scores are cached, so a round that changes nothing is free.
const ROUNDS: usize = 3;

pub struct Search<'a> {
    pub space: Space,
    pub goal: Goal,
    pub measure: &'a (dyn Fn(MemoryConfiguration) -> Result<Score, Error> + Sync),
    pub tried: Vec<(Candidate, Score)>,
}

impl Search<'_> {
    /// Returns the best candidate, if the space has any.
    pub fn run(&mut self, bar: &ProgressBar) -> Result<Option<(Candidate, Score)>, Error> {
        let starts = self.space.starts();
        bar.set_length((starts.len() * ROUNDS * AXES.len()) as u64);
        let mut ends = Vec::new();
        for mut current in starts {
            for axis in [AXES; ROUNDS].into_iter().flatten() {
                let candidates = [vec![current], self.space.along(axis, current)].concat();
                self.try_new(&candidates)?;
                current = self.best(&candidates).map_or(current, |(best, _)| *best);
                bar.set_message(format!("{} configurations tried", self.tried.len()));
                bar.inc(1);
            }
            ends.push(current);
        }
        Ok(self.best(&ends).cloned())
    }

    /// The best candidate. A tie goes to the first, so that a key is changed only for a gain.
    fn best(&self, candidates: &[Candidate]) -> Option<&(Candidate, Score)> {
        (candidates.iter().filter_map(|candidate| self.find(candidate)))
            .reduce(|best, next| if self.goal.prefers(&next.1, &best.1) { next } else { best })
    }

    fn find(&self, candidate: &Candidate) -> Option<&(Candidate, Score)> {
        self.tried.iter().find(|(known, _)| known == candidate)
    }

    /// Measures the candidates that have not been tried, on all cores.
    fn try_new(&mut self, candidates: &[Candidate]) -> Result<(), Error> {
        let mut new: Vec<(Candidate, OnceLock<_>)> = Vec::new();
        for &candidate in candidates {
            if self.find(&candidate).is_none() && new.iter().all(|(other, _)| *other != candidate) {
                new.push((candidate, OnceLock::new()));
            }
        }
        let (next, measure) = (AtomicUsize::new(0), self.measure);
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(new.len()) {
                scope.spawn(|| {
                    while let Some((candidate, score)) =
                        new.get(next.fetch_add(1, Ordering::Relaxed))
                    {
                        score.get_or_init(|| measure(candidate.configuration()));
                    }
                });
            }
        });
        for (candidate, score) in new {
            self.tried.extend(score.into_inner().transpose()?.map(|score| (candidate, score)));
        }
        Ok(())
    }
}
