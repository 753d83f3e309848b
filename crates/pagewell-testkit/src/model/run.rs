//! Runs a sequence against the model, with and without faults.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pagewell::MemoryManagement;

use super::state::Model;
use super::{ceiling, host, waits};
use crate::failure::{Checked, Failure};
use crate::faulty::Fault;
use crate::reach::Reach;
use crate::sequence::{Sequence, fault};

/// The slow checks run once in this many operations.
const THOROUGH_EVERY: usize = 16;

impl Sequence {
    /// Runs the operations, checking the contracts after each, and then lets go of everything and
    /// checks that nothing is held.
    pub fn run(&self) -> Result<Reach, Failure> {
        self.run_under(None)
    }

    /// Runs the sequence with its first storage call failing, then with its second, and so on
    /// through all of them. Each fails once and for good, as a lack of memory and as another error.
    pub fn run_with_every_fault(&self) -> Result<Reach, Failure> {
        let mut reach = self.run()?;
        for calls in 0..reach.calls {
            for kind in 0..4 {
                reach += self.run_under(Some(fault(calls, kind)))?;
            }
        }
        Ok(reach)
    }

    fn run_under(&self, fault: Option<Fault>) -> Result<Reach, Failure> {
        Model::run(self, fault.clone()).map_err(|why| {
            let (under, method) = match fault {
                Some(fault) => (format!("\nunder {fault:?}"), "run_with_every_fault"),
                None => (String::new(), "run"),
            };
            Failure::new(format_args!("{why}{under}\nto repeat it:\n{self:?}.{method}().unwrap();"))
        })
    }
}

impl Model {
    fn run(sequence: &Sequence, fault: Option<Fault>) -> Checked<Reach> {
        let run = || {
            let mut model = Self::new(&sequence.device);
            let blocks_unmapping = fault.as_ref().is_some_and(Fault::blocks_unmapping);
            fault.into_iter().for_each(|fault| model.storage.inject(fault));
            if model.start(sequence)? {
                for (at, op) in sequence.ops.iter().enumerate() {
                    let place = |why: Failure| why.within(format_args!("operation {at}, `{op}`"));
                    model.step(op).map_err(place)?;
                    if !sequence.quiet {
                        model.audit(at % THOROUGH_EVERY == THOROUGH_EVERY - 1).map_err(place)?;
                    }
                }
            } else if blocks_unmapping && model.device.stats().mappings > 0 {
                return model.finish_stranded();
            }
            model.finish().map_err(|why| why.within("at the end"))
        };
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("");
            Err(Failure::new(format_args!("a panic: {text}")))
        })
    }

    /// Makes the manager. Returns false if an injected fault prevented that.
    fn start(&mut self, sequence: &Sequence) -> Checked<bool> {
        let memory = match MemoryManagement::new(self.storage.clone(), sequence.config.clone()) {
            Ok(memory) => memory,
            Err(_) if self.faulted() => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        let announced = self.announced.clone();
        memory
            .on_release(move |page| announced.lock().expect("nothing panics under it").push(page));
        self.limit = memory.usage().limit;
        self.spill = host::spill(&sequence.config);
        self.ceiling = ceiling::factor(&sequence.config);
        self.ceiling_is_per_stream = ceiling::is_per_stream(&sequence.config);
        match waits::promise(&sequence.config, &self.limits) {
            waits::Promise::Ceiling => {}
            promise => {
                self.never_waits = promise == waits::Promise::NoWait;
                self.ceiling = f64::INFINITY;
            }
        }
        self.memory = Some(memory);
        self.absorb().map(|()| true)
    }
}
