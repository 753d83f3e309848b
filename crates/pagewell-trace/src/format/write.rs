//! Writes pagewell's own CSV.

use std::io::{self, BufWriter, Write};

use pagewell::Lifetime;

use super::native::{NAMES, needs_guard};
use crate::trace::{Details, Event, Trace};

impl Trace {
    /// Writes CSV that [`read`](Self::read) turns into an equal trace. Allocations are numbered
    /// from zero, and the optional columns are written if any allocation needs them.
    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let mut output = BufWriter::new(output);
        let detailed = self.details.len() > 1;
        let (width, rest) = if detailed { (8, ",,,,") } else { (4, "") };
        writeln!(output, "{}", NAMES.all[..width].join(","))?;
        let (mut ids, mut next_id) = (vec![0u64; self.slots()], 0);
        for event in &self.events {
            match *event {
                Event::Alloc { slot, bytes, stream, details } => {
                    ids[slot as usize] = next_id;
                    write!(output, "alloc,{next_id},{bytes},{stream}")?;
                    next_id += 1;
                    if detailed {
                        write_details(&mut output, self.details(details))?;
                    }
                    writeln!(output)
                }
                Event::Use { slot, stream } => {
                    writeln!(output, "use,{},,{stream}{rest}", ids[slot as usize])
                }
                Event::Free { slot } => writeln!(output, "free,{},,{rest}", ids[slot as usize]),
                Event::Step => writeln!(output, "step,,,{rest}"),
                Event::Trim => writeln!(output, "trim,,,{rest}"),
            }?;
        }
        output.flush()
    }
}

fn write_details(output: &mut impl Write, details: &Details) -> io::Result<()> {
    let Details { label, kind, align, lifetime } = details;
    write!(output, ",")?;
    if let Some(label) = label {
        let guard = if needs_guard(label) { "'" } else { "" };
        write!(output, "\"{guard}{}\"", label.replace('"', "\"\""))?;
    }
    let lifetime = if *lifetime == Lifetime::Transient { "" } else { lifetime.name() };
    write!(output, ",{},{align},{lifetime}", kind.bits())
}
