//! Records commands on a pool's buffers, and holds those buffers until the submit.

use std::sync::Arc;

use pagewell::{Error, Request};
use wgpu::BufferUsages;

use super::bind_group::BindGroup;
use super::binder::Binder;
use super::buffer::Buffer;
use super::recording::Recording;
use super::repeats::Claim;
use super::shared::Shared;
use crate::binding::WgpuBinding;
use crate::storage::kinds::{COPYABLE, kind};
use crate::storage::transfer::{BATCH, WORD};

/// Records commands, for [`WgpuPool::submit`](crate::WgpuPool::submit).
///
/// The memory that its commands use is not reused elsewhere until it is submitted or dropped. So
/// encoders can be recorded on any thread, and submitted in any order or never. A call that fails
/// records nothing.
#[derive(Debug)]
#[must_use = "nothing runs until the encoder is submitted"]
pub struct Encoder {
    recording: Recording,
    /// Why wgpu refused the commands, if it has.
    failure: Option<Error>,
    binder: Binder,
    /// They come after the binder, so that a set is free only once its pages are.
    claims: Vec<Claim>,
}

impl Encoder {
    pub(super) fn new(pool: Arc<Shared>) -> Self {
        Self {
            recording: Recording::default(),
            failure: None,
            binder: Binder::new(pool),
            claims: Vec::new(),
        }
    }

    /// Takes a buffer with undefined contents, for an intermediate result. It may reuse the memory
    /// of a buffer that earlier commands of this encoder use and that you have dropped, so a long
    /// chain of kernels needs little memory.
    ///
    /// Until the submit, only this encoder can use the buffer, and any other use is an error.
    /// Afterwards it is like any other buffer.
    pub fn temporary<'a>(&'a self, request: impl Into<Request<'a>>) -> Result<Buffer, Error> {
        let request = request.into().within(&self.binder.scope);
        Ok(Buffer::new(self.pool().reserve(request)?, None))
    }

    /// Records a dispatch of `pipeline`, with `groups` as its bind groups from number zero up.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidCommand`] if a group does not match its layout, or if a read-only binding
    /// shares a wgpu buffer with a writable one. [`Error::Misaligned`] and
    /// [`Error::OverDeviceLimit`] for a range that the device cannot bind.
    pub fn dispatch(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        groups: &[&BindGroup],
        [x, y, z]: [u32; 3],
    ) -> Result<(), Error> {
        let groups = self.binder.resolve(groups)?;
        let pass = self.recording.pass(self.binder.pool.storage().device(), groups.len());
        pass.set_pipeline(pipeline);
        for (number, (group, offsets)) in (0..).zip(&groups) {
            pass.set_bind_group(number, group, offsets);
        }
        pass.dispatch_workgroups(x, y, z);
        Ok(())
    }

    /// Records a copy of all of `from` to the start of `to`. It works for any two buffers under any
    /// preset, and also for two slices of one buffer, even if they overlap.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `to` is shorter than `from`, and [`Error::Misaligned`] for a
    /// [slice](Buffer::slice) that cannot be copied.
    pub fn copy(&mut self, from: &Buffer, to: &Buffer) -> Result<(), Error> {
        let to = to.slice(..from.len())?;
        let (source, target) = (self.binder.hold(from)?, self.binder.hold(&to)?);
        if from.is_empty() {
            return Ok(());
        }
        Error::check_aligned(from.start, WORD)?;
        check_writable(&to, &target)?;
        if !source.buffer().usage().contains(BufferUsages::COPY_SRC) {
            return Err(Error::InvalidState("a copy needs a source with `COPY_SRC`"));
        }
        if source.page_id() == target.page_id() {
            return self.copy_within_page(&source, &target);
        }
        let (from, to, size) = (source.buffer(), target.buffer(), source.bound_size());
        self.raw().copy_buffer_to_buffer(from, source.offset(), to, target.offset(), size);
        Ok(())
    }

    /// wgpu refuses a copy within one buffer, so this goes through another, a piece at a time.
    fn copy_within_page(&mut self, from: &WgpuBinding, to: &WgpuBinding) -> Result<(), Error> {
        let (page, size) = (from.buffer(), from.bound_size());
        let request = Request::new(size.min(BATCH)).label("the relay of a copy");
        // A page of another kind is sure to be another buffer.
        let extra = if page.usage() == COPYABLE { BufferUsages::STORAGE } else { COPYABLE };
        let relay = self.temporary(request.kind(kind(COPYABLE | extra)))?;
        let relay = self.binder.hold(&relay)?;
        let mut starts: Vec<u64> = (0..size).step_by(BATCH as usize).collect();
        if from.offset() < to.offset() {
            starts.reverse();
        }
        let (encoder, via, at) = (self.raw(), relay.buffer(), relay.offset());
        for start in starts {
            let len = (size - start).min(BATCH);
            encoder.copy_buffer_to_buffer(page, from.offset() + start, via, at, len);
            encoder.copy_buffer_to_buffer(via, at, page, to.offset() + start, len);
        }
        Ok(())
    }

    /// Records a write of `data` to the start of `buffer`, in order with the other commands. The
    /// data waits in a buffer of its own until the submit.
    pub fn write(&mut self, buffer: &Buffer, data: &[u8]) -> Result<(), Error> {
        let request = Request::new(data.len() as u64).label("a write, until it is submitted");
        let source = Buffer::new(self.pool().reserve(request)?, None);
        self.pool().write(&source, data)?;
        self.copy(&source, buffer)
    }

    /// Records a command that zeroes `buffer`.
    pub fn clear(&mut self, buffer: &Buffer) -> Result<(), Error> {
        let place = self.binder.hold(buffer)?;
        if buffer.is_empty() {
            return Ok(());
        }
        check_writable(buffer, &place)?;
        place.clear(self.raw())
    }

    /// Has wgpu encode the commands that are recorded so far. The submit does that too, so call
    /// this only to move the work to another thread, or to learn of an error earlier. You can go on
    /// recording afterwards.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidCommand`] with wgpu's message. The encoder can then no longer be submitted.
    pub fn finish(&mut self) -> Result<(), Error> {
        if self.failure.is_none() && self.recording.is_open() {
            self.claims.extend(self.binder.pool.repeats.end_step());
            let Binder { pool, constants, .. } = &mut self.binder;
            let finished = pool.validate(|| self.recording.finish());
            let outcome = finished.and_then(|()| constants.write(pool.storage()));
            self.failure = outcome.err().map(|error| match (error, &self.binder.suspects) {
                (Error::InvalidCommand(why), Some(suspects)) if why.contains("conflicting") => {
                    Error::InvalidCommand(format!("{why}\n{suspects}"))
                }
                (error, _) => error,
            });
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Submits all of `encoders`, or none.
    pub(super) fn submit(pool: &Arc<Shared>, mut encoders: Vec<Self>) -> Result<(), Error> {
        let (mut commands, mut unzeroed) = (Vec::new(), Vec::new());
        for encoder in &mut encoders {
            if !Arc::ptr_eq(&encoder.binder.pool, pool) {
                return Err(Error::InvalidState("the encoder belongs to another pool"));
            }
            encoder.finish()?;
            commands.append(&mut encoder.recording.finished);
            unzeroed.append(&mut encoder.binder.unzeroed);
        }
        pool.zeroer.zero(pool.storage(), &unzeroed)?;
        pool.validate(|| pool.storage().submit_dispatches(commands))
    }

    fn pool(&self) -> &Shared {
        &self.binder.pool
    }
}

/// For commands that `Encoder` lacks, such as render passes, indirect dispatches and queries.
///
/// The pool does not see what you do with wgpu's own objects. Record them only in this encoder,
/// stay within each binding's range, and never destroy its buffer.
impl Encoder {
    /// wgpu's encoder.
    pub fn raw(&mut self) -> &mut wgpu::CommandEncoder {
        self.recording.encoder(self.binder.pool.storage().device())
    }

    /// Holds `buffer` for this encoder, and returns its wgpu buffer, offset and size.
    pub fn raw_buffer(&mut self, buffer: &Buffer) -> Result<WgpuBinding, Error> {
        self.pool().check_owner(buffer)?;
        self.pool().zero(buffer)?;
        self.binder.hold(buffer)
    }

    /// Holds the buffers of `group` for this encoder, and returns the bind group and the dynamic
    /// offsets for `set_bind_group`.
    pub fn raw_bind_group(
        &mut self,
        group: &BindGroup,
    ) -> Result<(wgpu::BindGroup, Vec<u32>), Error> {
        Ok(self.binder.resolve(&[group])?.remove(0))
    }
}

fn check_writable(buffer: &Buffer, place: &WgpuBinding) -> Result<(), Error> {
    buffer.check_whole_words()?;
    let lacking = Error::InvalidState("a copy, write or clear needs a target with `COPY_DST`");
    place.buffer().usage().contains(BufferUsages::COPY_DST).then_some(()).ok_or(lacking)
}
