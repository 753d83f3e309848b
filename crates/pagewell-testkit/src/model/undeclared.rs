//! Uses that the manager is not told of, as PyTorch and CuPy allow.
//!
//! A program that makes such a use promises only one thing: the allocation's own stream waits for
//! the use before that stream touches the memory again. The model adds this wait as late as it can,
//! just before the stream's next work.

use pagewell::ComputeStorage;
use pagewell::storage::SimStream;

use super::state::Model;
use crate::failure::Checked;
use crate::sequence::op::Op;

/// A stream that is never registered.
const STRANGER: SimStream = SimStream::new(999);

impl Model {
    pub(super) fn allow_undeclared_uses(&mut self, op: &Op) -> Checked {
        if let (Some(stream), Some(memory)) = (self.stream(op.stream)?, &self.memory) {
            memory.allow_undeclared_uses(stream.id)?;
            self.undeclared.entry(stream.device).or_default();
        }
        Ok(())
    }

    pub(super) fn use_undeclared(&mut self, op: &Op) -> Checked {
        let at = self.pick(op.item, |it| {
            it.handle().is_some()
                && it.batches.is_empty()
                && it.graph_pool == 0
                && self.undeclared.contains_key(&it.stream.device)
        });
        let Some(at) = at.filter(|_| self.recording.is_none()) else { return Ok(()) };
        let user = self.streams[op.stream as usize % 4].map_or(STRANGER, |stream| stream.device);
        let allocation = &self.allocations[at];
        let own = allocation.stream.device;
        self.device.wait_on_device(&user, &self.device.record_fence(&own)?)?;
        allocation.bind().iter().for_each(|binding| self.device.launch(user, binding));
        let used = self.device.record_fence(&user)?;
        self.fences.push(used.clone());
        self.undeclared.entry(own).or_default().push(used);
        self.reach.undeclared_uses += 1;
        Ok(())
    }
}
