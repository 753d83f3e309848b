//! The virtual pool's memory: frames in one address range, the *arena*, which all lanes share.
//!
//! ```text
//! |<-------- homes -------->|<------------- stitches ------------->|
//! [ f0 | f1 | f2 | f3 | f4 ]    [ f1 | f3 | f4 ]   [ f4 | f0 ]
//! ```
//!
//! Each frame is mapped at its home for life, and in any number of stitches. The [`Range`] records which bytes
//! of the homes are free, and who may use them. They pass between lanes with no storage call, and need not be
//! whole frames.

mod arena;
mod dispatch;
mod frames;
mod growth;
mod plan;
mod release;
mod serve;
mod stitches;
#[cfg(test)]
mod tests;

pub(super) use self::arena::Arena;
