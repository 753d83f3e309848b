//! Chooses the holes that a new stitch is made of.
//!
//! Only whole frames can be mapped, so two consecutive pieces of a stitch must meet at frame
//! boundaries. Only the first piece may start, and only the last may end, in a frame that is partly
//! in use.
//!
//! ```text
//! a hole    ..used..[ head | body: whole frames | tail ]..used..
//! ```

use alloc::vec::Vec;

use super::frames::Frames;
use crate::pool::Hole;

#[derive(Clone, Copy, Debug)]
struct Parts {
    hole: Hole,
    head: u64,
    body: u64,
    tail: u64,
}

impl Frames {
    /// Splits a hole into head, body and tail. Returns `None` if the hole lies strictly inside one
    /// frame.
    fn parts(&self, hole: Hole) -> Option<Parts> {
        let touched = self.slice(self.touching(hole.offset, hole.end()));
        let (first, last) = (touched.first()?, touched.last()?);
        let start = if first.home == hole.offset { first.home } else { first.home + first.size };
        let end = if last.home + last.size == hole.end() { hole.end() } else { last.home };
        (start <= end).then(|| Parts {
            hole,
            head: start - hole.offset,
            body: end - start,
            tail: hole.end() - end,
        })
    }

    /// Chooses pieces of `holes` that add up to `size` bytes, and returns them in the order in
    /// which to map them. If the holes are not enough, the error is the number of bytes missing.
    pub(super) fn plan(&self, size: u64, holes: &[Hole]) -> Result<Vec<Hole>, u64> {
        let mut parts: Vec<Parts> = holes.iter().filter_map(|hole| self.parts(*hole)).collect();
        // Small holes go first, so that the large ones are left for requests that need no stitch.
        parts.sort_by_key(|part| part.body);
        let longest = |parts: &[Parts], end: fn(&Parts) -> u64| {
            (0..parts.len()).filter(|&at| end(&parts[at]) > 0).max_by_key(|&at| end(&parts[at]))
        };
        let first = longest(&parts, |part| part.head).map(|at| parts.remove(at));
        let mut last = longest(&parts, |part| part.tail).map(|at| parts.remove(at));
        // One hole may supply both the first piece and the last. New frames can merge two holes
        // into one, and the merged hole must not supply less than the two did.
        if let Some(first) = first.filter(|first| first.tail > last.map_or(0, |last| last.tail)) {
            parts.extend(last.replace(Parts { head: first.head + first.body, body: 0, ..first }));
        }
        let body = |part: &Parts, tail: u64| Hole {
            offset: part.hole.offset + part.head,
            size: part.body + tail,
            ..part.hole
        };
        let first = first.map(|part| Hole { size: part.head + part.body, ..part.hole });
        let candidates = first
            .into_iter()
            .chain(parts.iter().map(|part| body(part, 0)))
            .chain(last.map(|part| body(&part, part.tail)));

        let mut pieces = Vec::new();
        let mut missing = size;
        for piece in candidates.filter(|piece| piece.size > 0) {
            pieces.push(Hole { size: piece.size.min(missing), ..piece });
            missing = missing.saturating_sub(piece.size);
            if missing == 0 {
                return Ok(pieces);
            }
        }
        Err(missing)
    }
}
