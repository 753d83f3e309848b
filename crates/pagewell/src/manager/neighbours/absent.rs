//! The types of `linux.rs`, where there are no neighbours and so no such values.

use core::time::Duration;

#[cfg(feature = "std")]
pub(in crate::manager) enum Listener {}

#[cfg(feature = "std")]
impl Listener {
    pub(in crate::manager) fn open(_device: u128) -> Option<Self> {
        None
    }

    pub(in crate::manager) fn seat(&self) -> u32 {
        match *self {}
    }

    pub(in crate::manager) fn accept(&self, _: Duration) -> Option<Asker> {
        match *self {}
    }

    pub(in crate::manager) fn close(&self) {}
}

#[cfg(feature = "std")]
pub(in crate::manager) enum Asker {}

#[cfg(feature = "std")]
impl Asker {
    pub(in crate::manager) fn stays_for(&self, _: Duration) -> bool {
        match *self {}
    }
}

#[derive(Debug)]
pub(in crate::manager) enum Question {}

impl Question {
    pub(in crate::manager) fn ask(_device: u128, _own_seat: Option<u32>) -> Option<Self> {
        None
    }

    pub(in crate::manager) fn is_open(&self) -> bool {
        match *self {}
    }

    pub(in crate::manager) fn await_answer(&self, _: Duration) -> bool {
        match *self {}
    }
}
