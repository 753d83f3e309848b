//! A shared allocation on a socket: a header, and then its page or its frames, in batches.
//!
//! All numbers are 64-bit and little-endian.
//!
//! ```text
//! header   MAGIC, parts, 1 if they are frames, offset, length
//! part     size, 1 if it has a descriptor, the length of its token, the token padded to its most
//! ```
//!
//! A batch's file descriptors travel with its first byte.

use alloc::vec::Vec;
use core::mem::MaybeUninit;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::storage::PageToken;

/// The most parts that are sent in one batch. Batching keeps few file descriptors open at once,
/// however large the allocation is.
pub(super) const BATCH: usize = 64;
const MAGIC: u64 = u64::from_le_bytes(*b"pgwell\0\x01");
const MAX_PARTS: u64 = 1 << 20;
/// The bound on a received size or offset, which keeps their sums from overflowing.
const MAX_BYTES: u64 = 1 << 43;
const PART: usize = 24 + PageToken::MAX_BYTES;
/// Suppresses `SIGPIPE`, which would kill a C program that writes to a closed socket.
#[cfg(not(target_vendor = "apple"))]
const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;
#[cfg(target_vendor = "apple")]
const NO_SIGNAL: SendFlags = SendFlags::empty();

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) parts: usize,
    pub(super) in_frames: bool,
    pub(super) offset: u64,
    pub(super) len: u64,
}

fn check(valid: bool, what: &str) -> io::Result<()> {
    if valid { Ok(()) } else { Err(io::Error::new(io::ErrorKind::InvalidData, what)) }
}

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    core::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]))
}

fn send(socket: &UnixStream, mut bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    while !bytes.is_empty() {
        let sent =
            retry_on_intr(|| sendmsg(socket, &[IoSlice::new(bytes)], &mut control, NO_SIGNAL))?;
        bytes = &bytes[sent..];
        control.clear();
    }
    Ok(())
}

impl Header {
    pub(super) fn send(self, socket: &UnixStream) -> io::Result<()> {
        let words = [MAGIC, self.parts as u64, self.in_frames.into(), self.offset, self.len];
        send(socket, words.map(u64::to_le_bytes).as_flattened(), &[])
    }

    pub(super) fn receive(mut socket: &UnixStream) -> io::Result<Self> {
        let mut bytes = [0; 40];
        socket.read_exact(&mut bytes)?;
        let [magic, parts, in_frames, offset, len] = words(&bytes);
        check(magic == MAGIC, "what came is no shared allocation")?;
        let most = if in_frames == 0 { 1 } else { MAX_PARTS };
        check(
            parts <= most && (parts == 0) == (len == 0) && offset.max(len) <= MAX_BYTES,
            "its header is damaged",
        )?;
        Ok(Self { parts: parts as usize, in_frames: in_frames != 0, offset, len })
    }
}

/// Sends one batch, each part with its size.
pub(super) fn send_parts(socket: &UnixStream, parts: &[(u64, PageToken)]) -> io::Result<()> {
    let mut bytes = Vec::new();
    for (size, token) in parts {
        check(token.bytes.len() <= PageToken::MAX_BYTES, "the storage's token is too long")?;
        let words = [*size, token.descriptor.is_some().into(), token.bytes.len() as u64];
        bytes.extend(words.map(u64::to_le_bytes).as_flattened().iter().chain(&token.bytes));
        bytes.resize(bytes.len().next_multiple_of(PART), 0);
    }
    let descriptors = parts.iter().filter_map(|(_, token)| token.descriptor.as_ref());
    send(socket, &bytes, &descriptors.map(AsFd::as_fd).collect::<Vec<_>>())
}

pub(super) fn receive_parts(
    mut socket: &UnixStream,
    count: usize,
) -> io::Result<Vec<(u64, PageToken)>> {
    let mut bytes = alloc::vec![0; count * PART];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let first = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::empty())
    })?;
    socket.read_exact(&mut bytes[first.bytes..])?;
    let rights = |message| {
        if let RecvAncillaryMessage::ScmRights(rights) = message { Some(rights) } else { None }
    };
    let mut descriptors = control.drain().filter_map(rights).flatten();
    let read = |part: &[u8]| {
        let [size, has_descriptor, len] = words(part);
        check(
            (1..=MAX_BYTES).contains(&size) && len <= PageToken::MAX_BYTES as u64,
            "a part is damaged",
        )?;
        let descriptor = (has_descriptor != 0).then(|| descriptors.next()).flatten();
        check(
            descriptor.is_some() == (has_descriptor != 0),
            "a file descriptor is missing: this process may have too many open",
        )?;
        descriptor.iter().try_for_each(|descriptor| fcntl_setfd(descriptor, FdFlags::CLOEXEC))?;
        Ok((size, PageToken::new(&part[24..][..len as usize], descriptor)))
    };
    bytes.chunks(PART).map(read).collect()
}
