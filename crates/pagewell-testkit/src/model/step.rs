//! Runs one operation, by passing it to the file that handles its verb.

use pagewell::MemoryManagement;

use super::sleep;
use super::state::Model;
use crate::failure::{Checked, ensure};
use crate::sequence::fault;
use crate::sequence::op::{Op, Verb};

impl Model {
    pub(super) fn step(&mut self, op: &Op) -> Checked {
        use Verb as V;
        if self.asleep && sleep::needs_memory(op.verb) {
            self.step(&Op { verb: V::Wake, ..*op })?;
            if self.asleep {
                return Ok(());
            }
        }
        self.faults_before = self.storage.faults();
        self.may_wait = self.memory.is_none()
            || matches!(op.verb, V::Reserve | V::Trim | V::Cap | V::Limit | V::Compact | V::Close)
            || matches!(op.verb, V::Growable | V::Resize | V::Sleep | V::Wake)
            || matches!(op.verb, V::Offload | V::Restore);
        let asleep = self
            .memory
            .iter()
            .filter(|_| self.asleep)
            .map(|it| it.totals().bytes_asleep)
            .sum::<u64>();
        let held = self.storage.bytes_reserved();
        let peak = std::mem::replace(&mut self.storage.state().peak_bytes, held);
        self.peak_held = self.peak_held.max(peak);
        match op.verb {
            V::Reserve | V::TryReserve => self.reserve_and_check_waits(op)?,
            V::Adopt => self.adopt(op)?,
            V::Growable => self.reserve_growable(op)?,
            V::Resize => self.resize(op)?,
            V::Compact => self.compact(op)?,
            V::Drop => self.drop_keeper(op)?,
            V::Clone | V::Slice | V::Bind => self.add_keeper(op)?,
            V::Export => self.export(op)?,
            V::Lock => self.lock(op)?,
            V::Unlock => self.unlock(op.item),
            V::Use => self.use_on(op)?,
            V::AllowUndeclared => self.allow_undeclared_uses(op)?,
            V::UseUndeclared => self.use_undeclared(op)?,
            V::Finish => self.finish_fence(op),
            V::Step => self.device.step(),
            V::Retire => self.retire(op)?,
            V::Record => self.record(op)?,
            V::Submit | V::Discard => self.end_encoder(op.scope, op.verb == V::Submit)?,
            V::Capture => self.capture(op)?,
            V::EndCapture => self.end_capture(op.item % 4 != 3)?,
            V::Replay => self.replay(op)?,
            V::DropGraph => self.drop_graph(op.item),
            V::Cleanup => self.memory.iter().for_each(MemoryManagement::cleanup),
            V::Trim => self.trim(op.awaits)?,
            V::Cap => self.set_max_cached(op)?,
            V::Limit => self.set_limit(op)?,
            // Inject no fault once the manager is dropped. It would rightly leak the memory that
            // the storage then fails to release, and the final check would report the leak.
            V::Fail if self.memory.is_none() => {}
            V::Fail => self.storage.inject(fault(op.item, op.kind)),
            V::Heal => self.storage.heal(),
            V::Close => self.close()?,
            V::Sleep => self.sleep(op)?,
            V::Wake => self.wake()?,
            V::Offload => self.offload(op)?,
            V::Restore => self.restore()?,
            V::Share => self.share(op)?,
            V::Grant => self.grant(op)?,
        }
        self.reach.operations += 1;
        self.absorb()?;
        let peak = self.storage.state().peak_bytes;
        ensure!(
            peak <= self.limit.unwrap_or(u64::MAX).max(held + asleep),
            "{peak} bytes pass the limit"
        );
        Ok(())
    }
}
