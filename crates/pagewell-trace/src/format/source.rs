//! A file's bytes: unpacked, decoded, and held to the limits on size.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{TraceError, TraceErrorKind, limits};

/// Files that are often mistaken for a trace, by their first bytes.
const OTHER_FORMATS: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a zip archive, a workbook or a model; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd; unpack it, or use gzip"),
    (b"\xfd7zXZ", "packed with xz; unpack it, or use gzip"),
    (b"BZh9", "packed with bzip2; unpack it, or use gzip"),
    (b"\xff\xfe\0\0", "UTF-32 text; save it as UTF-8"),
];

/// A stream of bytes whose start can be looked at.
pub(super) struct Source<'a> {
    ahead: Cursor<Vec<u8>>,
    rest: Box<dyn Read + 'a>,
    /// Bytes taken from the file itself so far.
    pub(super) packed: Rc<Cell<u64>>,
}

impl<'a> Source<'a> {
    pub(super) fn open(file: &'a mut dyn Read) -> Result<Self, TraceError> {
        let packed = Rc::<Cell<u64>>::default();
        let rest = Box::new(Metered { file, packed: packed.clone() });
        let mut source = Self { ahead: Cursor::default(), rest, packed: packed.clone() };
        if source.peek()?.starts_with(&[0x1f, 0x8b]) {
            source = source.through(|file| Unpacked {
                gzip: MultiGzDecoder::new(file),
                unpacked: 0,
                packed,
            });
        }
        let start = source.peek()?;
        match OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
            Some((_, what)) => {
                Err(TraceError::new(TraceErrorKind::UnknownFormat, format_args!("this is {what}")))
            }
            None => Ok(source),
        }
    }

    fn through<R: Read + 'a>(self, filter: impl FnOnce(Self) -> R) -> Self {
        Self { ahead: Cursor::default(), packed: self.packed.clone(), rest: Box::new(filter(self)) }
    }

    /// The first bytes. Call it before reading.
    pub(super) fn peek(&mut self) -> Result<&[u8], TraceError> {
        if self.ahead.get_ref().is_empty() {
            (&mut self.rest).take(32).read_to_end(self.ahead.get_mut())?;
        }
        Ok(self.ahead.get_ref())
    }

    /// Drops a byte-order mark, and turns text that it marks as UTF-16 into UTF-8. Other bytes pass unchanged.
    pub(super) fn into_text(self) -> Self {
        self.through(|bytes| {
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
        })
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.ahead.read(buffer)? {
            0 => self.rest.read(buffer),
            len => Ok(len),
        }
    }
}

/// Counts the file's bytes. Its I/O errors get their kind here, so that they are not later mistaken
/// for damaged gzip data.
struct Metered<'a> {
    file: &'a mut dyn Read,
    packed: Rc<Cell<u64>>,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = loop {
            match self.file.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => break read.map_err(|error| io::Error::other(TraceError::from(error)))?,
            }
        };
        self.packed.set(self.packed.get() + len as u64);
        limits::check_file_size(self.packed.get()).map_err(io::Error::other)?;
        Ok(len)
    }
}

struct Unpacked<'a> {
    gzip: MultiGzDecoder<Source<'a>>,
    unpacked: u64,
    packed: Rc<Cell<u64>>,
}

impl Read for Unpacked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.gzip.read(buffer).map_err(|error| {
            io::Error::other(error.downcast().unwrap_or_else(|error| {
                let cause = match error.kind() {
                    io::ErrorKind::UnexpectedEof => "the gzip data is cut off".into(),
                    _ => format!("the gzip data is damaged: {error}"),
                };
                TraceError::new(TraceErrorKind::Damaged, cause)
            }))
        })?;
        self.unpacked += len as u64;
        limits::check_unpacked(self.unpacked, self.packed.get()).map_err(io::Error::other)?;
        Ok(len)
    }
}
