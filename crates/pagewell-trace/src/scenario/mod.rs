//! Generated traces: kinds of behaviour that the recorded ones lack.

mod kinds;
mod script;

use self::script::Script;
use crate::trace::Trace;

/// A way of using memory, from which any number of traces can be generated.
///
/// ```
/// use pagewell_trace::Scenario;
///
/// let server = Scenario::named("many_streams").unwrap();
/// assert_eq!(server.seed(7).shortened(100).trace().streams(), 32);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Scenario {
    name: &'static str,
    write: fn(&mut Script),
    seed: u64,
    divisor: u64,
}

impl Scenario {
    /// Every scenario.
    pub fn all() -> impl ExactSizeIterator<Item = Self> {
        kinds::ALL.into_iter().map(|(name, write)| Self { name, write, seed: 1, divisor: 1 })
    }

    /// The scenario with this name, if there is one.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|scenario| scenario.name == name)
    }

    /// Its name, such as `two_streams`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Picks other random sizes and streams.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Divides the number of steps by `divisor`.
    pub fn shortened(self, divisor: u64) -> Self {
        Self { divisor: divisor.max(1), ..self }
    }

    /// Generates the trace. The same settings give the same trace.
    pub fn trace(&self) -> Trace {
        let mut script = Script::new(self.seed, self.divisor);
        (self.write)(&mut script);
        script.finish()
    }
}
