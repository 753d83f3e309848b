//! The streams of the simulated device, as vector clocks.

use alloc::vec::Vec;

/// For each stream, a count of its pieces of work.
#[derive(Clone, Debug, Default)]
pub(super) struct Clock(Vec<u64>);

impl Clock {
    pub(super) fn covers(&self, work: Work) -> bool {
        self.0.get(work.stream).is_some_and(|&count| count >= work.number)
    }

    pub(super) fn covers_all(&self, other: &Self) -> bool {
        other
            .0
            .iter()
            .enumerate()
            .all(|(stream, &number)| number == 0 || self.covers(Work { stream, number }))
    }

    pub(super) fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            *mine = (*mine).max(*theirs);
        }
    }
}

/// The `number`th piece of work on a stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) stream: usize,
    number: u64,
}

#[derive(Debug, Default)]
pub(super) struct Stream {
    /// All that the stream's next work comes after.
    pub(super) after: Clock,
    /// The stream has work before every fence, until the next step.
    pub(super) busy: bool,
}

#[derive(Debug, Default)]
pub(super) struct Streams {
    streams: Vec<Stream>,
    pub(super) done: Clock,
}

impl Streams {
    pub(super) fn get(&mut self, stream: usize) -> &mut Stream {
        if stream >= self.streams.len() {
            self.streams.resize_with(stream + 1, Stream::default);
        }
        &mut self.streams[stream]
    }

    pub(super) fn issue(&mut self, stream: usize) -> Work {
        let counts = &mut self.get(stream).after.0;
        counts.resize(counts.len().max(stream + 1), 0);
        counts[stream] += 1;
        Work { stream, number: counts[stream] }
    }

    pub(super) fn fence(&mut self, stream: usize) -> Clock {
        if self.get(stream).busy {
            self.issue(stream);
        }
        self.get(stream).after.clone()
    }

    pub(super) fn finish_all(&mut self) {
        for stream in &mut self.streams {
            self.done.join(&stream.after);
            stream.busy = false;
        }
    }
}
