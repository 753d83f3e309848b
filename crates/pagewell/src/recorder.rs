//! Writes a manager's requests as a CSV trace.

use std::boxed::Box;
use std::cell::Cell;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::string::String;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use crate::request::Lifetime;
use crate::storage::MemoryKind;
use crate::sync::contain;

/// Rows are written out once this many bytes of them have gathered.
const BUFFER: usize = 16 << 10;

/// A sink for a trace. Give it to [`start_recording`](crate::MemoryManagement::start_recording).
///
/// It writes plain CSV in whole rows, and holds back at most 16 KiB of them. If a write fails, it
/// warns on standard error and records no more; the program goes on. The sink may call the manager.
///
/// ```
/// # use pagewell::{MemoryManagement, Preset, Recorder, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
/// memory.start_recording(Recorder::new(std::io::stdout()));
/// drop(memory.reserve(4096)?); // an `alloc` row and a `free` row
/// memory.stop_recording()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Recorder {
    rows: Mutex<String>,
    /// Locked while the sink runs. Only `finish` blocks on this lock. Other calls that find it
    /// taken leave their rows in `rows`.
    output: Mutex<Output>,
    /// A `step` or `trim` row waits to be written out.
    is_urgent: AtomicBool,
}

struct Output {
    sink: Box<dyn Write + Send>,
    failure: Option<io::Error>,
}

std::thread_local!(static IN_SINK: Cell<bool> = const { Cell::new(false) });

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The columns of an `alloc` row.
pub(crate) struct AllocRow {
    pub(crate) id: u64,
    pub(crate) bytes: u64,
    pub(crate) stream: u32,
    pub(crate) label: Option<crate::sync::Arc<str>>,
    pub(crate) kind: MemoryKind,
    pub(crate) align: u64,
    pub(crate) lifetime: Lifetime,
}

impl Recorder {
    /// Records to `sink`.
    pub fn new(sink: impl Write + Send + 'static) -> Self {
        let rows = "op,id,bytes,stream,label,kind,align,lifetime\n".into();
        let output = Mutex::new(Output { sink: Box::new(sink), failure: None });
        Self { rows: Mutex::new(rows), output, is_urgent: AtomicBool::new(false) }
    }

    /// Records to the file at `path`, replacing what is there.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        File::create(path).map(Self::new)
    }

    /// Records to a new file. Where `path` exists, `trace.csv` becomes `trace.1.csv` and so on, so
    /// that the managers and processes that share a configuration overwrite nothing.
    pub(crate) fn create_beside(path: &Path) -> io::Result<Self> {
        let extension = path.extension().unwrap_or("csv".as_ref()).to_string_lossy();
        let mut candidate = path.to_path_buf();
        let mut number = 0;
        loop {
            match File::create_new(&candidate) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
                opened => return opened.map(Self::new),
            }
            candidate = path.with_extension(std::format!("{number}.{extension}"));
        }
    }

    pub(crate) fn alloc(&self, row: &AllocRow) {
        let AllocRow { id, bytes, stream, .. } = row;
        let label = Field(row.label.as_deref().unwrap_or(""));
        let lifetime = if row.lifetime == Lifetime::Transient { "" } else { row.lifetime.name() };
        let (kind, align) = (row.kind.bits(), row.align);
        self.row(format_args!("alloc,{id},{bytes},{stream},{label},{kind},{align},{lifetime}"));
    }

    pub(crate) fn used(&self, id: u64, stream: u32) {
        self.row(format_args!("use,{id},,{stream},,,,"));
    }

    pub(crate) fn free(&self, id: u64) {
        self.row(format_args!("free,{id},,,,,,"));
    }

    /// Adds a `step` or `trim` row, which is written out at once with everything before it.
    pub(crate) fn mark(&self, op: &str) {
        self.row(format_args!("{op},,,,,,,"));
        self.is_urgent.store(true, Ordering::SeqCst);
    }

    fn row(&self, row: fmt::Arguments<'_>) {
        let _ = writeln!(lock(&self.rows), "{row}");
    }

    /// Writes out the rows if there are enough of them, or one is urgent. No lock may be held.
    pub(crate) fn flush_if_due(&self) {
        if self.is_urgent.load(Ordering::SeqCst) || lock(&self.rows).len() >= BUFFER {
            self.flush();
        }
    }

    /// Writes out the rows, unless the sink is running. The next row then tries again.
    pub(crate) fn flush(&self) {
        match self.output.try_lock() {
            Ok(mut output) => self.write_to(&mut output),
            Err(TryLockError::Poisoned(output)) => self.write_to(&mut output.into_inner()),
            Err(TryLockError::WouldBlock) => {}
        }
    }

    fn write_to(&self, Output { sink, failure }: &mut Output) {
        self.is_urgent.store(false, Ordering::SeqCst);
        let rows = core::mem::take(&mut *lock(&self.rows));
        if failure.is_some() {
            return;
        }
        let was_in_sink = IN_SINK.replace(true);
        // Rows are written from drops, where a panic could abort the program.
        let written = contain(|| sink.write_all(rows.as_bytes()).and_then(|()| sink.flush()));
        IN_SINK.set(was_in_sink);
        *failure = written.unwrap_or_else(|| Err(io::Error::other("the sink panicked"))).err();
        if let Some(error) = failure {
            let _ = writeln!(io::stderr(), "pagewell: warning: recording stopped: {error}");
        }
    }

    /// Writes out the last rows, and closes the sink. A call from inside a sink does nothing, and
    /// leaves that work to the recorder's drop.
    pub(crate) fn finish(&self) -> io::Result<()> {
        if IN_SINK.get() {
            return Ok(());
        }
        let mut output = lock(&self.output);
        self.write_to(&mut output);
        let closed =
            core::mem::replace(&mut *output, Output { sink: Box::new(io::sink()), failure: None });
        drop(output);
        closed.failure.map_or(Ok(()), Err)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.flush();
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}

/// A label as a CSV field. A label that a spreadsheet would run as a formula, or that a reader
/// would trim, gets a leading apostrophe, which the trace reader removes.
struct Field<'a>(&'a str);

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let guard = self.0.starts_with(|c: char| "=+-@'".contains(c) || c.is_whitespace());
        write!(f, "\"{}{}\"", if guard { "'" } else { "" }, self.0.replace('"', "\"\""))
    }
}
