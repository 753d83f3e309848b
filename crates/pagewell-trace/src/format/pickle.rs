//! Reads a pickle as plain data. There is no way to import or call anything.
//!
//! Objects lie in one table and refer to each other by index. So a memo reference costs four bytes
//! however large its target is, and neither reading nor dropping recurses. (`serde-pickle` copies
//! the target of each reference, which lets a small file consume any amount of memory.)

use std::io::{self, BufReader, Read};

use super::source::Source;
use super::{TraceError, TraceErrorKind, limits};

/// The position of an object in its [`Pickle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Ref(u32);

/// Stands for every value that no reader needs: `None`, booleans, floats and bytes.
const OTHER: Ref = Ref(0);
const UNSET: Ref = Ref(u32::MAX);

enum Object {
    Other,
    Whole(u64),
    Text(Box<str>),
    /// A list, tuple or set.
    List {
        items: Vec<Ref>,
        depth: u8,
    },
    /// Keys are positions in `Pickle::keys`.
    Dict {
        entries: Vec<(u8, Ref)>,
        depth: u8,
    },
}

pub(super) struct Pickle {
    objects: Vec<Object>,
    /// The only dictionary keys that are kept, which bounds the cost of a look-up.
    keys: &'static [&'static str],
}

impl Pickle {
    /// Returns the objects and the outermost of them.
    pub(super) fn read(
        source: Source<'_>,
        keys: &'static [&'static str],
    ) -> Result<(Self, Ref), TraceError> {
        let mut machine = Machine {
            pickle: Self { objects: vec![Object::Other], keys },
            input: BufReader::with_capacity(64 << 10, source),
            position: 0,
            memory: 0,
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
        };
        while machine.step()? {}
        let root = machine.pop()?;
        // Read to the end, so that a gzip file's checksum is verified.
        io::copy(&mut machine.input, &mut io::sink())?;
        Ok((machine.pickle, root))
    }

    fn object(&self, object: Ref) -> &Object {
        &self.objects[object.0 as usize]
    }

    pub(super) fn whole(&self, object: Ref) -> Option<u64> {
        if let Object::Whole(number) = self.object(object) { Some(*number) } else { None }
    }

    pub(super) fn text(&self, object: Ref) -> Option<&str> {
        if let Object::Text(text) = self.object(object) { Some(text) } else { None }
    }

    pub(super) fn list(&self, object: Ref) -> Option<&[Ref]> {
        if let Object::List { items, .. } = self.object(object) { Some(items) } else { None }
    }

    pub(super) fn get(&self, object: Ref, key: &str) -> Option<Ref> {
        debug_assert!(self.keys.contains(&key));
        let Object::Dict { entries, .. } = self.object(object) else { return None };
        entries.iter().find(|entry| self.keys[usize::from(entry.0)] == key).map(|entry| entry.1)
    }

    fn depth(&self, object: Ref) -> u8 {
        match self.object(object) {
            Object::List { depth, .. } | Object::Dict { depth, .. } => *depth,
            _ => 0,
        }
    }
}

struct Machine<'a> {
    pickle: Pickle,
    input: BufReader<Source<'a>>,
    position: u64,
    /// Bytes that the objects, the stack and the memo have taken.
    memory: u64,
    stack: Vec<Ref>,
    marks: Vec<usize>,
    memo: Vec<Ref>,
}

impl Machine<'_> {
    /// Runs one opcode, named as in Python's `pickletools`. Returns false after the last.
    fn step(&mut self) -> Result<bool, TraceError> {
        match self.number::<1>()? as u8 {
            b'.' /* STOP */ => return Ok(false),
            0x80 /* PROTO */ => match self.number::<1>()? {
                2..=5 => Ok(()),
                other => Err(self.damaged(&format!("protocol {other} is not one of 2 to 5"))),
            },
            0x95 /* FRAME */ => self.number::<8>().map(drop),
            b'(' /* MARK */ => self.mark(),
            b'0' /* POP */ => self.pop().map(drop),
            b'1' /* POP_MARK */ => self.since_mark().map(|start| self.stack.truncate(start)),
            b'2' /* DUP */ => self.top().and_then(|top| self.push(top)),

            b'N' | 0x88 | 0x89 /* NONE, NEWTRUE, NEWFALSE */ => self.push(OTHER),
            b'G' /* BINFLOAT */ => self.number::<8>().and_then(|_| self.push(OTHER)),
            b'K' /* BININT1 */ => self.number::<1>().and_then(|n| self.create(Object::Whole(n))),
            b'M' /* BININT2 */ => self.number::<2>().and_then(|n| self.create(Object::Whole(n))),
            b'J' /* BININT */ => self.integer(4),
            0x8a /* LONG1 */ => self.number::<1>().and_then(|len| self.integer(len)),
            0x8b /* LONG4 */ => self.number::<4>().and_then(|len| self.integer(len)),
            0x8c | b'U' /* SHORT_BINUNICODE, SHORT_BINSTRING */ => self.text::<1>(),
            b'X' | b'T' /* BINUNICODE, BINSTRING */ => self.text::<4>(),
            0x8d /* BINUNICODE8 */ => self.text::<8>(),
            b'C' /* SHORT_BINBYTES */ => self.bytes::<1>(),
            b'B' /* BINBYTES */ => self.bytes::<4>(),
            0x8e | 0x96 /* BINBYTES8, BYTEARRAY8 */ => self.bytes::<8>(),

            b']' | b')' | 0x8f /* EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET */ => self.create(list()),
            b'}' /* EMPTY_DICT */ => self.create(dict()),
            count @ 0x85..=0x87 /* TUPLE1 to TUPLE3 */ => {
                self.last(usize::from(count - 0x84)).and_then(|start| self.wrap(start, list()))
            }
            b't' | b'l' | 0x91 /* TUPLE, LIST, FROZENSET */ => {
                self.since_mark().and_then(|start| self.wrap(start, list()))
            }
            b'd' /* DICT */ => self.since_mark().and_then(|start| self.wrap(start, dict())),
            b'a' /* APPEND */ => self.last(1).and_then(|start| self.fill(start)),
            b's' /* SETITEM */ => self.last(2).and_then(|start| self.fill(start)),
            b'e' | b'u' | 0x90 /* APPENDS, SETITEMS, ADDITEMS */ => {
                self.since_mark().and_then(|start| self.fill(start))
            }

            0x94 /* MEMOIZE */ => self.remember(self.memo.len() as u64),
            b'q' /* BINPUT */ => self.number::<1>().and_then(|at| self.remember(at)),
            b'r' /* LONG_BINPUT */ => self.number::<4>().and_then(|at| self.remember(at)),
            b'h' /* BINGET */ => self.number::<1>().and_then(|at| self.recall(at)),
            b'j' /* LONG_BINGET */ => self.number::<4>().and_then(|at| self.recall(at)),

            b'c' | b'i' | b'o' | b'b' | b'R' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                Err(TraceError::new(TraceErrorKind::UnknownFormat, format_args!(
                    "this pickle asks for Python code at byte {}, and none is ever run; a PyTorch memory snapshot is plain data",
                    self.position - 1
                )))
            }
            other => Err(self.damaged(&format!("opcode {other:#04x} is not known"))),
        }?;
        Ok(true)
    }

    fn damaged(&self, why: &str) -> TraceError {
        let cause = format!("the pickle is damaged at byte {}: {why}", self.position);
        TraceError::new(TraceErrorKind::Damaged, cause)
    }

    fn cut_off() -> TraceError {
        TraceError::new(TraceErrorKind::Damaged, "the pickle is cut off")
    }

    fn too_deep() -> TraceError {
        TraceError::limit("a pickle may be nested at most 64 deep")
    }

    fn read_exact(&mut self, bytes: &mut [u8]) -> Result<(), TraceError> {
        self.position += bytes.len() as u64;
        self.input.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::cut_off(),
            _ => error.into(),
        })
    }

    /// Reads an unsigned little-endian number of `N` bytes.
    fn number<const N: usize>(&mut self) -> Result<u64, TraceError> {
        let mut bytes = [0; 8];
        self.read_exact(&mut bytes[..N]).map(|()| u64::from_le_bytes(bytes))
    }

    fn skip(&mut self, len: u64) -> Result<(), TraceError> {
        if len > 0 && io::copy(&mut (&mut self.input).take(len), &mut io::sink())? < len {
            return Err(Self::cut_off());
        }
        self.position += len;
        Ok(())
    }

    /// Reads a signed number of `len` bytes. No reader needs a number outside the range of `u64`,
    /// so such a number becomes `OTHER`.
    fn integer(&mut self, len: u64) -> Result<(), TraceError> {
        let mut bytes = [0; 16];
        let Some(digits) = usize::try_from(len).ok().and_then(|len| bytes.get_mut(..len)) else {
            return self.skip(len).and_then(|()| self.push(OTHER));
        };
        self.read_exact(digits)?;
        let negative = digits.last().is_some_and(|&high| high >= 0x80);
        match u64::try_from(u128::from_le_bytes(bytes)) {
            Ok(number) if !negative => self.create(Object::Whole(number)),
            _ => self.push(OTHER),
        }
    }

    /// Reads text, and keeps as much as a label can hold.
    fn text<const N: usize>(&mut self) -> Result<(), TraceError> {
        let len = self.number::<N>()?;
        let mut kept = vec![0; len.min(limits::LABEL_BYTES as u64) as usize];
        self.read_exact(&mut kept)?;
        self.skip(len - kept.len() as u64)?;
        let text: Box<str> = String::from_utf8_lossy(&kept).into();
        self.charge(text.len() as u64)?;
        self.create(Object::Text(text))
    }

    fn bytes<const N: usize>(&mut self) -> Result<(), TraceError> {
        let len = self.number::<N>()?;
        self.skip(len).and_then(|()| self.push(OTHER))
    }

    fn charge(&mut self, bytes: u64) -> Result<(), TraceError> {
        self.memory += bytes;
        limits::check_pickle_memory(self.memory, self.input.get_ref().packed.get())
    }

    /// Pushes an object on the stack. The memory charged for that also covers the object's later
    /// place in a container.
    fn push(&mut self, object: Ref) -> Result<(), TraceError> {
        self.stack.push(object);
        self.charge(size_of::<Ref>() as u64)
    }

    fn create(&mut self, object: Object) -> Result<(), TraceError> {
        self.charge(size_of::<Object>() as u64)?;
        self.pickle.objects.push(object);
        self.push(Ref(self.pickle.objects.len() as u32 - 1))
    }

    /// Where the last `count` objects start on the stack.
    fn last(&self, count: usize) -> Result<usize, TraceError> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|&start| start >= floor);
        start.ok_or_else(|| self.damaged("an object is missing"))
    }

    fn top(&self) -> Result<Ref, TraceError> {
        self.last(1).map(|at| self.stack[at])
    }

    fn pop(&mut self) -> Result<Ref, TraceError> {
        self.last(1).map(|at| self.stack.remove(at))
    }

    fn mark(&mut self) -> Result<(), TraceError> {
        self.marks.push(self.stack.len());
        if self.marks.len() > limits::PICKLE_NESTING { Err(Self::too_deep()) } else { Ok(()) }
    }

    fn since_mark(&mut self) -> Result<usize, TraceError> {
        self.marks.pop().ok_or_else(|| self.damaged("a mark is missing"))
    }

    /// Replaces the objects from `start` with a new container that holds them.
    fn wrap(&mut self, start: usize, container: Object) -> Result<(), TraceError> {
        self.create(container)?;
        self.stack[start..].rotate_right(1);
        self.fill(start + 1)
    }

    /// Moves the objects from `start` into the container below them.
    fn fill(&mut self, start: usize) -> Result<(), TraceError> {
        let target = self.stack[self.last(self.stack.len() - start + 1)?];
        let (pickle, new) = (&mut self.pickle, &self.stack[start..]);
        let nested = new.iter().map(|&item| pickle.depth(item)).max().unwrap_or(0) + 1;
        if usize::from(nested) > limits::PICKLE_NESTING {
            return Err(Self::too_deep());
        }
        let mut container =
            std::mem::replace(&mut pickle.objects[target.0 as usize], Object::Other);
        match &mut container {
            Object::List { items, depth } => {
                items.extend_from_slice(new);
                *depth = nested.max(*depth);
            }
            Object::Dict { entries, depth } if new.len().is_multiple_of(2) => {
                for pair in new.chunks_exact(2) {
                    let name = pickle.text(pair[0]);
                    if let Some(key) = pickle.keys.iter().position(|&key| Some(key) == name) {
                        entries.retain(|entry| usize::from(entry.0) != key);
                        entries.push((key as u8, pair[1]));
                    }
                }
                *depth = nested.max(*depth);
            }
            _ => return Err(self.damaged("items do not suit what they are added to")),
        }
        pickle.objects[target.0 as usize] = container;
        self.stack.truncate(start);
        Ok(())
    }

    fn remember(&mut self, at: u64) -> Result<(), TraceError> {
        let top = self.top()?;
        if let Some(gap) = at.checked_sub(self.memo.len() as u64) {
            self.charge((gap + 1) * size_of::<Ref>() as u64)?;
            self.memo.resize(at as usize + 1, UNSET);
        }
        self.memo[at as usize] = top;
        Ok(())
    }

    fn recall(&mut self, at: u64) -> Result<(), TraceError> {
        match self.memo.get(at as usize) {
            None | Some(&UNSET) => Err(self.damaged("a reference names nothing")),
            Some(&object) => self.push(object),
        }
    }
}

fn list() -> Object {
    Object::List { items: Vec::new(), depth: 1 }
}

fn dict() -> Object {
    Object::Dict { entries: Vec::new(), depth: 1 }
}
