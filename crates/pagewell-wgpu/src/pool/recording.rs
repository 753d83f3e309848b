//! The wgpu side of an `Encoder`: an open encoder, its compute pass, and finished commands.

use wgpu::{CommandBuffer, CommandEncoder, ComputePass, Device};

/// The pass comes first, so that it is dropped before its encoder.
#[derive(Debug, Default)]
pub(super) struct Recording {
    /// Dispatches in a row share one pass.
    pass: Option<ComputePass<'static>>,
    encoder: Option<CommandEncoder>,
    /// How many bind groups the last dispatch set.
    groups: usize,
    pub(super) finished: Vec<CommandBuffer>,
}

impl Recording {
    fn open<'a>(
        encoder: &'a mut Option<CommandEncoder>,
        device: &Device,
    ) -> &'a mut CommandEncoder {
        encoder.get_or_insert_with(|| device.create_command_encoder(&Default::default()))
    }

    pub(super) fn encoder(&mut self, device: &Device) -> &mut CommandEncoder {
        self.pass = None;
        Self::open(&mut self.encoder, device)
    }

    /// The pass for a dispatch that sets `groups` bind groups. A pass remembers its groups, whose
    /// memory may have been reused since. So a dispatch that sets fewer gets a new pass.
    pub(super) fn pass(&mut self, device: &Device, groups: usize) -> &mut ComputePass<'static> {
        if groups < std::mem::replace(&mut self.groups, groups) {
            self.pass = None;
        }
        self.pass.get_or_insert_with(|| {
            let encoder = Self::open(&mut self.encoder, device);
            encoder.begin_compute_pass(&Default::default()).forget_lifetime()
        })
    }

    pub(super) fn is_open(&self) -> bool {
        self.encoder.is_some()
    }

    pub(super) fn finish(&mut self) {
        self.pass = None;
        self.finished.extend(self.encoder.take().map(CommandEncoder::finish));
    }
}
