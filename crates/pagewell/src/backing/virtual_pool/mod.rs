//! The virtual pool's memory: frames in one address range, the *arena*, which all lanes share.
//!
//! ```text
//! |<-------- homes -------->|<------------- stitches ------------->|
//! [ f0 | f1 | f2 | f3 | f4 ]    [ f1 | f3 | f4 ]   [ f4 | f0 ]
//! ```
//!
//! Each frame is mapped at its *home* for life. When no hole fits a request, scattered free frames
//! are mapped a second time, side by side, as a *stitch*. A frame can be in any number of stitches.
//!
//! The [`Range`](crate::pool::Range) records which bytes of the homes are free, and which lanes may
//! use them. Free bytes pass between lanes with no storage call, and need not be whole frames.
//!
//! `arena` has the state. `release`, `growth`, `serve` and `spill` work on it, each using only those
//! before it, and `dispatch` implements `Backing` with them.

mod arena;
mod dispatch;
mod frames;
mod growth;
mod plan;
mod release;
mod serve;
mod spill;
mod stitches;
#[cfg(test)]
mod tests;

pub(super) use self::arena::Arena;
