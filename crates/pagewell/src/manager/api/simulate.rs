//! Operations on bindings that a test uses on the simulated device, in place of running kernels.

use super::Binding;
use crate::storage::{ComputeStorage, SimResource, SimStorage, SimStream};

fn span<S: ComputeStorage<Resource = SimResource>>(
    binding: &Binding<S>,
) -> (SimResource, u64, u64) {
    (*binding.resource(), binding.offset(), binding.size())
}

impl SimStorage {
    /// Queues work on `stream` that touches the bytes of `binding`.
    pub fn launch<S: ComputeStorage<Resource = SimResource>>(
        &self,
        stream: SimStream,
        binding: &Binding<S>,
    ) {
        self.launch_on(stream, binding.id(), span(binding));
    }

    /// Whether work on the device with the number `peer` could touch all the bytes of `binding`.
    pub fn is_reachable_from<S: ComputeStorage<Resource = SimResource>>(
        &self,
        peer: u32,
        binding: &Binding<S>,
    ) -> bool {
        self.is_open_to(peer, span(binding))
    }

    /// Whether work that has not finished touches any byte of `binding`, through any address.
    pub fn is_in_use<S: ComputeStorage<Resource = SimResource>>(
        &self,
        binding: &Binding<S>,
    ) -> bool {
        self.has_work_on(span(binding))
    }

    /// The bytes of `binding` that lie in host memory.
    pub fn bytes_on_host<S: ComputeStorage<Resource = SimResource>>(
        &self,
        binding: &Binding<S>,
    ) -> u64 {
        self.host_bytes_in(span(binding))
    }

    /// Writes `tag` over the bytes of `binding`, at once.
    pub fn fill<S: ComputeStorage<Resource = SimResource>>(&self, binding: &Binding<S>, tag: u64) {
        self.write_tag(span(binding), tag);
    }

    /// Whether `binding` still holds what a [`fill`](Self::fill) with `tag` wrote, unshifted. The
    /// binding may be shorter than the one that was filled.
    pub fn holds<S: ComputeStorage<Resource = SimResource>>(
        &self,
        binding: &Binding<S>,
        tag: u64,
    ) -> bool {
        self.has_tag(span(binding), tag)
    }
}
