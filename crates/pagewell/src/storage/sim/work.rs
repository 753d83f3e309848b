//! The streams of the simulated device, as vector clocks. A clock lists only unfinished work, so
//! idle streams cost nothing.

use alloc::vec::Vec;

/// The `number`th piece of work on a stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) stream: usize,
    number: u64,
}

/// The latest piece of work of some streams, in the order of the streams.
#[derive(Clone, Debug, Default)]
pub(super) struct Clock(Vec<Work>);

impl Clock {
    fn find(&self, stream: usize) -> Result<usize, usize> {
        self.0.binary_search_by_key(&stream, |work| work.stream)
    }

    pub(super) fn covers(&self, work: Work) -> bool {
        self.find(work.stream).is_ok_and(|at| self.0[at].number >= work.number)
    }

    fn add(&mut self, work: Work) {
        match self.find(work.stream) {
            Ok(at) => self.0[at].number = self.0[at].number.max(work.number),
            Err(at) => self.0.insert(at, work),
        }
    }
}

#[derive(Debug, Default)]
struct Stream {
    issued: u64,
    done: u64,
    /// The work that the stream's next work comes after. What is done may be left out.
    after: Clock,
    /// Until the next step, every new fence on the stream has unfinished work before it.
    busy: bool,
    /// It is in `active`.
    listed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Streams {
    streams: Vec<Stream>,
    /// The streams that have been used since the last step.
    active: Vec<usize>,
}

impl Streams {
    fn get(&mut self, stream: usize) -> &mut Stream {
        if stream >= self.streams.len() {
            self.streams.resize_with(stream + 1, Stream::default);
        }
        if !core::mem::replace(&mut self.streams[stream].listed, true) {
            self.active.push(stream);
        }
        &mut self.streams[stream]
    }

    pub(super) fn keep_busy(&mut self, stream: usize) {
        self.get(stream).busy = true;
    }

    pub(super) fn issue(&mut self, stream: usize) -> Work {
        let state = self.get(stream);
        state.issued += 1;
        let work = Work { stream, number: state.issued };
        state.after.add(work);
        work
    }

    /// All that the stream's next work comes after.
    pub(super) fn after(&mut self, stream: usize) -> Clock {
        self.get(stream).after.clone()
    }

    pub(super) fn fence(&mut self, stream: usize) -> Clock {
        if self.get(stream).busy {
            self.issue(stream);
        }
        self.after(stream)
    }

    /// The work of every stream.
    pub(super) fn fence_all(&mut self) -> Clock {
        let mut all = Clock::default();
        for stream in self.active.clone() {
            self.fence(stream).0.into_iter().for_each(|work| all.add(work));
        }
        all
    }

    pub(super) fn wait(&mut self, stream: usize, fence: &Clock) {
        let after = &mut self.get(stream).after;
        fence.0.iter().for_each(|work| after.add(*work));
    }

    pub(super) fn is_done(&self, work: Work) -> bool {
        self.streams.get(work.stream).is_some_and(|stream| stream.done >= work.number)
    }

    pub(super) fn has_passed(&self, fence: &Clock) -> bool {
        fence.0.iter().all(|work| self.is_done(*work))
    }

    pub(super) fn finish(&mut self, fence: &Clock) {
        for work in &fence.0 {
            let stream = self.get(work.stream);
            stream.done = stream.done.max(work.number);
        }
    }

    pub(super) fn finish_all(&mut self) {
        for stream in self.active.drain(..) {
            let stream = &mut self.streams[stream];
            stream.done = stream.issued;
            stream.busy = false;
            stream.listed = false;
            stream.after.0.clear();
        }
    }
}
