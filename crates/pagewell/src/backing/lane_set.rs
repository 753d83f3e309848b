//! A set of lane numbers, with insertion and removal in constant time.

use alloc::vec::Vec;

/// A set of lanes that is emptied as it is read.
#[derive(Debug, Default)]
pub(super) struct LaneSet {
    lanes: Vec<u32>,
    member: Vec<bool>,
}

impl LaneSet {
    pub(super) fn insert(&mut self, lane: u32) {
        self.member.resize(self.member.len().max(lane as usize + 1), false);
        if !core::mem::replace(&mut self.member[lane as usize], true) {
            self.lanes.push(lane);
        }
    }

    pub(super) fn contains(&self, lane: u32) -> bool {
        self.member.get(lane as usize) == Some(&true)
    }

    pub(super) fn pop(&mut self) -> Option<u32> {
        self.lanes.pop().inspect(|&lane| self.member[lane as usize] = false)
    }
}
