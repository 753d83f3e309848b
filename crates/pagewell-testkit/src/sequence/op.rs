//! One operation, and its line of text.

use std::fmt;
use std::str::FromStr;

use crate::failure::Failure;

macro_rules! verbs {
    ($($verb:ident $name:literal $weight:literal [$($field:ident)*])*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Verb { $($verb),* }

        impl Verb {
            /// Each verb, with how often it is drawn, out of 256.
            pub(super) const WEIGHTS: &[(Self, u8)] = &[$((Self::$verb, $weight)),*];

            fn name(self) -> &'static str {
                match self { $(Self::$verb => $name),* }
            }
        }

        impl Op {
            /// The fields that the verb reads.
            fn fields(&mut self) -> Vec<(&'static str, &mut u64)> {
                match self.verb {
                    $(Verb::$verb => vec![$((stringify!($field), &mut self.$field)),*]),*
                }
            }
        }
    };
}

verbs! {
    Reserve "reserve" 60 [size stream align kind persistent placement label scope awaits]
    Drop "drop" 56 [item]
    TryReserve "try-reserve" 6 [size stream align kind persistent placement label scope]
    Clone "clone" 3 [item]
    Slice "slice" 3 [item size]
    Bind "bind" 3 [item]
    Export "export" 1 [item]
    Lock "lock" 4 [item]
    Unlock "unlock" 4 [item]
    Cleanup "cleanup" 7 []
    Trim "trim" 2 [awaits]
    Cap "cap" 3 [size]
    Limit "limit" 3 [size]
    Compact "compact" 4 [size]
    Step "step" 4 []
    Finish "finish" 8 [item]
    Use "use" 10 [item stream]
    AllowUndeclared "allow-undeclared" 2 [stream]
    UseUndeclared "use-undeclared" 4 [item stream]
    Retire "retire" 2 [stream]
    Record "record" 7 [item scope stream]
    Submit "submit" 6 [scope]
    Discard "discard" 2 [scope]
    Capture "capture" 3 [stream item]
    EndCapture "end-capture" 7 [item]
    Replay "replay" 4 [item stream]
    DropGraph "drop-graph" 3 [item]
    Adopt "adopt" 2 [size stream]
    Growable "growable" 3 [size stream]
    Resize "resize" 8 [item size]
    Fail "fail" 3 [item kind]
    Heal "heal" 4 []
    Close "close" 1 []
    Sleep "sleep" 3 [item]
    Wake "wake" 2 []
    Share "share" 3 [item]
    Grant "grant" 2 [item]
    Offload "offload" 2 [item]
    Restore "restore" 2 []
}

/// Any operation is valid in any state: one that has nothing to act on does nothing. That lets a
/// failing sequence shrink by losing operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Op {
    pub(crate) verb: Verb,
    /// Picks an allocation, lock, fence or graph, modulo their number.
    pub(crate) item: u64,
    pub(crate) size: u64,
    pub(crate) stream: u64,
    /// Zero for none.
    pub(crate) align: u64,
    pub(crate) kind: u64,
    pub(crate) persistent: u64,
    /// One for unpooled memory, and two for shareable.
    pub(crate) placement: u64,
    /// Zero for none.
    pub(crate) label: u64,
    /// In a reserve, zero for none.
    pub(crate) scope: u64,
    /// Zero for the blocking call, and one for the async call. A higher number drops the future once
    /// it has been pending that many times, less one.
    pub(crate) awaits: u64,
}

impl Op {
    pub(super) fn new(verb: Verb) -> Self {
        Self {
            verb,
            item: 0,
            size: 0,
            stream: 0,
            align: 0,
            kind: 0,
            persistent: 0,
            placement: 0,
            label: 0,
            scope: 0,
            awaits: 0,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.verb.name())?;
        let mut copy = *self;
        let mut given = copy.fields().into_iter().filter(|(_, value)| **value != 0);
        given.try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

impl FromStr for Op {
    type Err = Failure;

    fn from_str(line: &str) -> Result<Self, Failure> {
        let wrong = |word: &str| Failure::new(format_args!("cannot read {word:?} in {line:?}"));
        let mut words = line.split_whitespace();
        let name = words.next().unwrap_or("");
        let verb = Verb::WEIGHTS.iter().find(|(verb, _)| verb.name() == name);
        let mut op = Self::new(verb.ok_or_else(|| wrong(name))?.0);
        for word in words {
            let (key, value) = word.split_once('=').ok_or_else(|| wrong(word))?;
            let field = op.fields().into_iter().find(|(name, _)| *name == key);
            *field.ok_or_else(|| wrong(word))?.1 = value.parse().map_err(|_| wrong(word))?;
        }
        Ok(op)
    }
}
