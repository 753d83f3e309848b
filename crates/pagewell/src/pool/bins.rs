//! Size bins, with a two-level bitmap that finds the next occupied one in constant time.
//!
//! ```text
//! summary   one bit for each word that is not zero
//! words     one bit for each bin that is not empty
//! heads     where the entries of each bin are; 32 bins to each doubling of size
//! ```

use crate::size::align_up;

const STEP_BITS: u32 = 5;
const BINS: usize = 2048;
const WORDS: usize = BINS / 64;

/// The end of a list. Entry zero of each table is a dummy, so code can write to the links of `NONE`
/// without checking for it.
pub(super) const NONE: u32 = 0;

/// The bin that holds `size`, which is from 1 to 2^62. A later bin holds only larger sizes.
#[inline(always)]
pub(super) fn bin_of(size: u64) -> usize {
    // The bits of a float approximate its logarithm: the exponent gives the power of two, and the
    // top bits of the mantissa give the step within it.
    let bin =
        |size: i64| ((size as f64).to_bits() >> (f64::MANTISSA_DIGITS - 1 - STEP_BITS)) as usize;
    bin(size as i64).wrapping_sub(bin(1)) % BINS
}

/// Rounds up to one of `steps` evenly spaced sizes in each doubling.
#[inline(always)]
pub(super) fn round_to_step(size: u64, steps: u64) -> u64 {
    let base = 1 << size.max(1).ilog2();
    let past_base = size.max(1) - base;
    // Avoid the division where possible, since it takes as long as the rest of a hit.
    if steps.is_power_of_two() {
        return base + align_up(past_base, (base >> steps.ilog2()).max(1));
    }
    base + past_base.next_multiple_of((base / steps).max(1)).min(base)
}

/// A `u32` for each bin, and which bins are occupied.
#[derive(Debug)]
pub(super) struct Bins {
    summary: u64,
    words: [u64; WORDS],
    heads: [u32; BINS],
}

impl Bins {
    pub(super) fn new() -> Self {
        Self { summary: 0, words: [0; WORDS], heads: [NONE; BINS] }
    }

    #[inline(always)]
    pub(super) fn head(&self, bin: usize) -> u32 {
        self.heads[bin % BINS]
    }

    pub(super) fn set_head(&mut self, bin: usize, entry: u32) {
        self.heads[bin % BINS] = entry;
    }

    #[inline(always)]
    pub(super) fn occupy(&mut self, bin: usize) {
        let bin = bin % BINS;
        self.words[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    /// Marks `bin` as unoccupied if `empty` is true, without a branch. `bin` must be occupied.
    #[inline(always)]
    pub(super) fn vacate_if(&mut self, bin: usize, empty: bool) {
        let bin = bin % BINS;
        let word = &mut self.words[bin / 64];
        *word ^= u64::from(empty) << (bin % 64);
        self.summary ^= u64::from(*word == 0) << (bin / 64);
    }

    /// Makes `entry` the head of the list in `bin`, and returns the previous head.
    #[inline(always)]
    pub(super) fn push(&mut self, bin: usize, entry: u32) -> u32 {
        self.occupy(bin);
        core::mem::replace(&mut self.heads[bin % BINS], entry)
    }

    /// Drops the head of the list in `bin` in favour of `next`, which may be `NONE`.
    #[inline(always)]
    pub(super) fn pop(&mut self, bin: usize, next: u32) {
        self.heads[bin % BINS] = next;
        self.vacate_if(bin, next == NONE);
    }

    /// The occupied bins, from the last one down.
    pub(super) fn occupied_downwards(&self) -> impl Iterator<Item = usize> {
        let set_bits = |mut bits: u64| {
            core::iter::from_fn(move || {
                let bit = bits.checked_ilog2()?;
                bits ^= 1 << bit;
                Some(bit as usize)
            })
        };
        set_bits(self.summary)
            .flat_map(move |word| set_bits(self.words[word]).map(move |bit| word * 64 + bit))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.summary == 0
    }

    /// The first occupied bin from `bin` on.
    #[inline(always)]
    pub(super) fn first_from(&self, bin: usize) -> Option<usize> {
        let word = bin / 64 % WORDS;
        let here = self.words[word] & (u64::MAX << (bin % 64));
        if here != 0 {
            return Some(word * 64 + here.trailing_zeros() as usize);
        }
        let later = self.summary & (u64::MAX << 1 << word);
        let word = later.trailing_zeros() as usize;
        self.words.get(word).map(|bits| word * 64 + bits.trailing_zeros() as usize)
    }

    /// The occupied bins from `bin` on.
    pub(super) fn occupied(&self, bin: usize) -> impl Iterator<Item = usize> {
        core::iter::successors(self.first_from(bin), |bin| self.first_from(bin + 1))
    }

    /// Whether the bitmap agrees with the heads.
    pub(super) fn is_consistent(&self) -> bool {
        self.occupied(0).eq((0..BINS).filter(|&bin| self.heads[bin] != NONE))
    }
}
