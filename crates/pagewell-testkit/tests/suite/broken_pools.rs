//! The pool suite catches pools that are broken on purpose.

use pagewell::pool::{Block, MemoryPool, Need, Page};
use pagewell::storage::Sharing;
use pagewell_testkit::{Failure, PoolSuite, Reach, Sequence};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    /// The rest of a hole starts one unit too early.
    OverlapsItsNeighbour,
    /// A hole that fits exactly is handed out and stays on the list.
    KeepsAnExactHole,
    LosesAMerge,
    LeaksAFreedBlock,
    GivesAShortBlock,
    Misaligns,
    KeepsARemovedPage,
    /// It insists on the page that it asked for, though memory is short.
    RefusesASmallerPage,
}

/// First fit over a sorted list of holes.
struct FirstFit {
    holes: Vec<Block>,
    alignment: u64,
    flaw: Flaw,
}

impl MemoryPool for FirstFit {
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let least = match self.flaw {
            Flaw::GivesAShortBlock => size - self.alignment,
            Flaw::RefusesASmallerPage => self.need_bytes(size),
            _ => size,
        };
        let at = self.holes.iter().position(|hole| hole.size >= least)?;
        let hole = self.holes[at];
        let step = match self.flaw {
            Flaw::OverlapsItsNeighbour => size - self.alignment,
            Flaw::Misaligns => size + 1,
            _ => size,
        };
        if hole.size > step {
            self.holes[at] = Block::new(hole.page, hole.offset + step, hole.size - step);
        } else if self.flaw != Flaw::KeepsAnExactHole {
            self.holes.remove(at);
        }
        Some(Block::new(hole.page, hole.offset, size.min(hole.size)))
    }

    fn need(&self, size: u64) -> Need {
        Need::page(self.need_bytes(size))
    }

    fn free(&mut self, block: Block) {
        if self.flaw != Flaw::LeaksAFreedBlock || block.offset == 0 {
            self.insert(block);
        }
    }

    fn add_page(&mut self, page: Page) {
        self.insert(Block::new(page.key, 0, page.size));
    }

    fn remove_page(&mut self, page: Page) {
        self.holes.retain(|hole| hole.page != page.key || self.flaw == Flaw::KeepsARemovedPage);
    }
}

impl FirstFit {
    fn need_bytes(&self, size: u64) -> u64 {
        size.next_power_of_two()
    }

    fn insert(&mut self, block: Block) {
        self.holes.push(block);
        self.holes.sort_by_key(|hole| (hole.page, hole.offset));
        self.holes.dedup_by(|upper, lower| {
            let touch = upper.page == lower.page && lower.offset + lower.size == upper.offset;
            let merge = touch && (self.flaw != Flaw::LosesAMerge || upper.offset != block.offset);
            lower.size += if merge { upper.size } else { 0 };
            merge
        });
    }
}

fn suite(flaw: Flaw) -> Result<Reach, Failure> {
    let suite = PoolSuite::new(move |options| match options.limits().sharing {
        Sharing::Never => Err(options.error("type", "this pool shares pages")),
        _ => Ok(FirstFit { holes: Vec::new(), alignment: options.limits().alignment, flaw }),
    });
    suite.sequences(32).run()
}

#[track_caller]
fn caught(flaw: Flaw, words: &str) -> String {
    let report = suite(flaw).expect_err("the suite passed a broken pool").to_string();
    assert!(report.contains(words), "{report}");
    report
}

#[test]
fn the_pool_passes_while_it_is_whole() {
    assert!(suite(Flaw::None).unwrap().allocations > 100);
}

/// Works through each page from front to back, and never goes back.
#[derive(Default)]
struct NeverReuses(Vec<Block>);

impl MemoryPool for NeverReuses {
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let rest = self.0.iter_mut().find(|rest| rest.size >= size)?;
        let block = Block::new(rest.page, rest.offset, size);
        *rest = Block::new(rest.page, rest.offset + size, rest.size - size);
        Some(block)
    }

    fn need(&self, size: u64) -> Need {
        Need::page(size.max(4 << 20))
    }

    fn free(&mut self, _: Block) {}

    fn add_page(&mut self, page: Page) {
        self.0.push(Block::new(page.key, 0, page.size));
    }

    fn remove_page(&mut self, page: Page) {
        self.0.retain(|rest| rest.page != page.key);
    }
}

#[test]
fn a_pool_that_never_reuses_a_byte_is_caught() {
    let suite = PoolSuite::new(|options| match options.limits().sharing {
        Sharing::Never => Err(options.error("type", "this pool shares pages")),
        _ => Ok(NeverReuses::default()),
    });
    let report = suite.sequences(4).run().unwrap_err().to_string();
    assert!(report.contains("freed bytes are not reused"), "{report}");
}

#[test]
fn an_overlap_of_one_unit_is_caught() {
    caught(Flaw::OverlapsItsNeighbour, "overlaps");
}

#[test]
fn a_block_that_is_handed_out_twice_is_caught_and_shrinks_to_a_short_test() {
    let report = caught(Flaw::KeepsAnExactHole, "overlaps");
    let text = report.split('"').collect::<Vec<_>>();
    let sequence = text[1..text.len() - 1].join("\"");
    assert!(sequence.parse::<Sequence>().is_ok() && sequence.lines().count() < 10, "{report}");
}

#[test]
fn a_lost_merge_is_caught() {
    caught(Flaw::LosesAMerge, "a merge was lost");
}

#[test]
fn a_leaked_block_is_caught() {
    caught(Flaw::LeaksAFreedBlock, "a merge was lost");
}

#[test]
fn a_short_block_is_caught() {
    caught(Flaw::GivesAShortBlock, "is too short");
}

#[test]
fn a_misaligned_block_is_caught() {
    caught(Flaw::Misaligns, "is misaligned");
}

#[test]
fn the_use_of_a_removed_page_is_caught() {
    // The page's key is used again, so what the stale hole runs into depends on the next page's size.
    let report = caught(Flaw::KeepsARemovedPage, "");
    assert!(report.contains("outside its page") || report.contains("overlaps"), "{report}");
}

#[test]
fn refusing_a_page_of_just_the_size_is_caught() {
    caught(Flaw::RefusesASmallerPage, "did not use the page");
}
