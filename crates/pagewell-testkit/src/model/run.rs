//! Runs a sequence against the model, with and without faults.

use super::Model;
use crate::sequence::fault;
use crate::{Failure, Fault, Reach, Sequence};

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
