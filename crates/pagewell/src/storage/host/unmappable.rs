//! Host memory where the system cannot map pages: no range or frame can exist.

use crate::storage::{MAPPING, StorageError};

pub(super) fn physical_memory() -> Option<u64> {
    None
}

pub(super) fn system_page() -> Option<u64> {
    None
}

#[derive(Debug)]
pub(super) enum Frame {}

#[derive(Debug)]
pub(super) enum Range {}

impl Range {
    pub(super) fn new(_: u64) -> Result<Self, StorageError> {
        Err(MAPPING)
    }

    pub(super) fn base(&self) -> *mut u8 {
        match *self {}
    }
}

#[derive(Debug)]
pub(super) struct Frames;

impl Frames {
    pub(super) fn new() -> Self {
        Self
    }

    pub(super) fn create(&mut self, _: u64) -> Result<Frame, StorageError> {
        Err(MAPPING)
    }

    pub(super) fn release(&mut self, frame: &Frame) -> u64 {
        match *frame {}
    }

    pub(super) fn forget(&mut self, range: &Range) -> u64 {
        match *range {}
    }

    pub(super) fn backs(&self, range: &Range, _: u64, _: u64) -> bool {
        match *range {}
    }

    pub(super) fn map(&mut self, range: &Range, _: u64, _: &[&Frame]) -> Result<(), StorageError> {
        match *range {}
    }

    pub(super) fn unmap(&mut self, range: &Range, _: u64, _: u64) -> Result<(), StorageError> {
        match *range {}
    }
}
