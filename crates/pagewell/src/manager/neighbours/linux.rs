//! Neighbours, through Unix sockets with abstract names.
//!
//! Such a name is no file, and ends with its process, so there is nothing to set up or clear away.
//! Each user has `SEATS` names for each device, and a manager listens on the first that is free.
//! To connect is to ask, and to close the connection is to answer; no byte is ever sent. Anybody can
//! use any abstract name, so both sides check the other's user id.

use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustix::event::{self, PollFd, PollFlags, Timespec};
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::PATIENCE;

/// The most managers of one user that can be asked on one device. A request that is about to fail
/// tries every seat, which takes a few microseconds for each empty one.
const SEATS: u32 = 64;

fn address(device: u128, seat: u32) -> Option<SocketAddrUnix> {
    let name = format!("pagewell/{}/{device:032x}/{seat}", geteuid().as_raw());
    SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()
}

fn socket() -> Option<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()
}

fn leads_to_this_user(socket: &OwnedFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

/// Waits at most `time` for one of `sockets` to be connected to or closed, and returns its index.
fn await_event(sockets: &[OwnedFd], time: Duration) -> Option<usize> {
    let mut polled: Vec<_> = sockets.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    let deadline = Instant::now() + time;
    rustix::io::retry_on_intr(|| {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        event::poll(&mut polled, Some(&left.unwrap_or_default()))
    })
    .ok()?;
    polled.iter().position(|it| !it.revents().is_empty())
}

/// The seat on which a manager can be asked.
pub(in crate::manager) struct Listener {
    socket: [OwnedFd; 1],
    seat: u32,
}

impl Listener {
    /// Returns `None` if every seat is taken, or the process may not use sockets.
    pub(in crate::manager) fn open(device: u128) -> Option<Self> {
        let socket = socket()?;
        let take =
            |&seat: &u32| address(device, seat).is_some_and(|at| net::bind(&socket, &at).is_ok());
        let seat = (0..SEATS).find(take)?;
        net::listen(&socket, SEATS as i32).ok()?;
        Some(Self { socket: [socket], seat })
    }

    pub(in crate::manager) fn seat(&self) -> u32 {
        self.seat
    }

    /// Waits at most `time` for a neighbour to ask.
    pub(in crate::manager) fn accept(&self, time: Duration) -> Option<Asker> {
        await_event(&self.socket, time)?;
        let accepted = net::accept_with(&self.socket[0], SocketFlags::CLOEXEC);
        // With no descriptor to spare, the connection stays queued and the next wait ends at once.
        let asker = accepted.inspect_err(|_| std::thread::park_timeout(time.min(PATIENCE))).ok()?;
        leads_to_this_user(&asker).then(|| Asker([asker]))
    }

    /// Ends a wait in `accept`, and refuses later askers.
    pub(in crate::manager) fn close(&self) {
        let _ = net::shutdown(&self.socket[0], Shutdown::Both);
    }
}

/// A neighbour that has asked. Dropping this is the answer.
pub(in crate::manager) struct Asker([OwnedFd; 1]);

impl Asker {
    /// Waits for `time`. Returns false as soon as the neighbour no longer waits for the answer.
    pub(in crate::manager) fn stays_for(&self, time: Duration) -> bool {
        await_event(&self.0, time).is_none()
    }
}

impl Drop for Asker {
    /// Merely closing the socket would not answer while a forked child has a copy of it.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.0[0], Shutdown::Both);
    }
}

/// One request's question to all neighbours.
#[derive(Debug)]
pub(in crate::manager) struct Question {
    unanswered: Mutex<Vec<OwnedFd>>,
    deadline: Instant,
}

impl Question {
    /// Asks every neighbour, without waiting. Returns `None` if there is none.
    pub(in crate::manager) fn ask(device: u128, own_seat: Option<u32>) -> Option<Self> {
        let connect = |seat| {
            let socket = socket()?;
            net::connect(&socket, &address(device, seat)?).ok()?;
            Some(socket).filter(leads_to_this_user)
        };
        let asked: Vec<_> =
            (0..SEATS).filter(|&seat| Some(seat) != own_seat).filter_map(connect).collect();
        let deadline = Instant::now() + PATIENCE;
        (!asked.is_empty()).then(|| Self { unanswered: Mutex::new(asked), deadline })
    }

    fn unanswered(&self) -> MutexGuard<'_, Vec<OwnedFd>> {
        self.unanswered.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether an answer may still come in time.
    pub(in crate::manager) fn is_open(&self) -> bool {
        !self.unanswered().is_empty() && Instant::now() < self.deadline
    }

    /// Waits at most `time` for the next answer. Returns true if it came, or if none will.
    pub(in crate::manager) fn await_answer(&self, time: Duration) -> bool {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let mut unanswered = self.unanswered();
        let answered = await_event(&unanswered, time.min(left));
        answered.map(|at| unanswered.swap_remove(at)).is_some() || left <= time
    }
}
