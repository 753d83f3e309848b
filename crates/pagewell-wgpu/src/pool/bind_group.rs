//! What a dispatch binds, and the layout that says how.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use wgpu::{BindGroupLayoutEntry, BindingType, BufferBindingType};

use super::buffer::Buffer;

/// A bind group layout from [`WgpuPool::layout`](crate::WgpuPool::layout). It derefs to wgpu's layout,
/// from which you make your pipeline layout. Keep it with the pipeline, since bind groups are cached
/// for each layout.
///
/// A layout that wgpu has derived from a shader works too: convert it with `Layout::from`.
/// wgpu does not tell what is in such a layout, so a conflict between its
/// bindings is found only when the encoder is finished.
#[derive(Clone, Debug)]
pub struct Layout(Arc<Described>);

#[derive(Debug)]
struct Described {
    /// No other layout ever has this number.
    id: u64,
    raw: wgpu::BindGroupLayout,
    entries: Vec<BindGroupLayoutEntry>,
}

impl Layout {
    pub(super) fn describe(raw: wgpu::BindGroupLayout, entries: Vec<BindGroupLayoutEntry>) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(Described { id: LAST_ID.fetch_add(1, Ordering::Relaxed), raw, entries }))
    }

    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    /// The type of a buffer binding, and whether it has a dynamic offset, if that is known.
    pub(super) fn buffer_type(&self, binding: u32) -> Option<(BufferBindingType, bool)> {
        match self.0.entries.iter().find(|entry| entry.binding == binding)?.ty {
            BindingType::Buffer { ty, has_dynamic_offset, .. } => Some((ty, has_dynamic_offset)),
            _ => None,
        }
    }
}

impl From<wgpu::BindGroupLayout> for Layout {
    fn from(raw: wgpu::BindGroupLayout) -> Self {
        Self::describe(raw, Vec::new())
    }
}

impl Deref for Layout {
    type Target = wgpu::BindGroupLayout;

    fn deref(&self) -> &wgpu::BindGroupLayout {
        &self.0.raw
    }
}

#[derive(Clone, Debug)]
pub(super) enum Resource {
    Buffer(Buffer),
    Constants(Box<[u8]>),
}

#[derive(Clone, Debug)]
pub(super) enum Source {
    Layout(Layout),
    Raw(wgpu::BindGroup),
}

/// The buffers and constants of a dispatch. Making one calls nothing in wgpu, so make one for each
/// dispatch if you like. The pool finds wgpu's bind group in its cache when you record the
/// dispatch, and reports any mistake then.
///
/// Like wgpu's own, it keeps its buffers alive, and any number of encoders can use it. Put textures
/// and samplers in a group of their own, which you create with wgpu and convert with
/// `BindGroup::from`.
#[derive(Clone, Debug)]
#[must_use]
pub struct BindGroup {
    pub(super) source: Source,
    /// In the order of their binding numbers.
    pub(super) resources: Vec<(u32, Resource)>,
}

impl BindGroup {
    /// Starts a group with no bindings.
    pub fn new(layout: &Layout) -> Self {
        let resources = Vec::with_capacity(layout.0.entries.len());
        Self { source: Source::Layout(layout.clone()), resources }
    }

    /// Puts a buffer at `binding`.
    pub fn buffer(self, binding: u32, buffer: &Buffer) -> Self {
        self.with(binding, Resource::Buffer(buffer.clone()))
    }

    /// Puts up to 16 KiB of constants at `binding`, which must be a uniform. They take no buffer of
    /// their own: all constants share one ring.
    pub fn constants(self, binding: u32, bytes: &[u8]) -> Self {
        self.with(binding, Resource::Constants(bytes.into()))
    }

    fn with(mut self, binding: u32, resource: Resource) -> Self {
        let at = self.resources.partition_point(|&(other, _)| other <= binding);
        self.resources.insert(at, (binding, resource));
        self
    }
}

impl From<wgpu::BindGroup> for BindGroup {
    fn from(raw: wgpu::BindGroup) -> Self {
        Self { source: Source::Raw(raw), resources: Vec::new() }
    }
}
