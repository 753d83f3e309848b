//! Other devices, and other processes.

use pagewell::Error;
use pagewell::storage::StorageError;

use super::state::Model;
use crate::failure::Checked;
use crate::sequence::device::PEERS;
use crate::sequence::op::Op;

impl Model {
    pub(super) fn grant(&mut self, op: &Op) -> Checked {
        let (peer, Some(memory)) = (op.item as u32 % (PEERS + 1) + 1, &self.memory) else {
            return Ok(());
        };
        match memory.grant_peer_access(peer) {
            Err(Error::Storage(StorageError::Unsupported(_))) if peer > PEERS => {}
            outcome => self.peers.extend(self.tolerate(outcome)?.then_some(peer)),
        }
        Ok(())
    }

    #[cfg(not(unix))]
    pub(super) fn share(&mut self, _: &Op) -> Checked {
        Ok(())
    }

    #[cfg(unix)]
    pub(super) fn share(&mut self, op: &Op) -> Checked {
        use pagewell::{MemoryManagement, Preset, Request};

        use super::allocation::{Keeper, Opened};
        use super::device::INSPECTOR;
        use crate::failure::{Failure, ensure};

        // One thread sends and then receives, so the message must fit in the socket.
        let most = self.limits.granularity.map_or(u64::MAX, |granule| 512 * granule);
        let at = self.pick(op.item, |it| it.handle().is_some() && (1..=most).contains(&it.len));
        // Sharing binds the memory, which would put it in a graph that is being captured.
        let at = at.filter(|&at| self.capture_on(self.allocations[at].stream).is_none());
        let (Some(at), Some(memory)) = (at, &self.memory) else { return Ok(()) };
        let Some(handle) = self.allocations[at].handle() else { return Ok(()) };
        let (near, far) = std::os::unix::net::UnixStream::pair().map_err(Failure::new)?;
        let is_adopted = self.allocations[at].counted == (0, 0);
        let share = match (memory.share(handle), self.allocations[at].shareable) {
            (Err(Error::InvalidState(_)), false) => memory.share_with_neighbours(handle),
            (Ok(_), false) => {
                return Err(Failure::new("memory that is not shareable was shared"));
            }
            (outcome, _) => outcome,
        };
        let share = match share.and_then(|share| share.send(&near).map(|()| share)) {
            Ok(share) => share,
            Err(Error::InvalidState(_)) if is_adopted => return Ok(()),
            Err(error) => return self.tolerate(Err(error)).map(drop),
        };
        let other =
            MemoryManagement::new(self.device.clone().with_addresses(u64::MAX), Preset::Auto)?;
        let request = Request::new(0).on(other.register_stream(INSPECTOR)?);
        // SAFETY: the simulated device has no real memory, and notices a release that comes too early.
        let theirs = unsafe { other.open_shared(&far, request) }?;
        ensure!(theirs.len() == handle.len(), "it opens with {} bytes", theirs.len());
        let keeper = Keeper::Shared(Opened { theirs, _share: share }, handle.bind());
        self.allocations[at].keepers.push(keeper);
        self.reach.shares += 1;
        self.verify(at)
    }
}
