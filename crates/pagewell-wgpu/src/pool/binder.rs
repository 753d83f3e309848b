//! Holds the buffers and constants of one encoder, and finds the bind groups for them.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use pagewell::{Error, PageId, Scope};
use wgpu::BufferBindingType;

use super::bind_group::{BindGroup, Layout, Resource, Source};
use super::buffer::Buffer;
use super::cache::{Key, Range};
use super::conflicts::{self, Use};
use super::constants::Constants;
use super::shared::Shared;
use super::zeros::Unzeroed;
use crate::binding::{WgpuBinding, bound_size};

/// What `set_bind_group` takes: a group, and its dynamic offsets.
pub(super) type Resolved = (wgpu::BindGroup, Vec<u32>);

#[derive(Debug)]
pub(super) struct Binder {
    pub(super) constants: Constants,
    /// The buffers that must be zeroed before the commands run.
    pub(super) unzeroed: Vec<Unzeroed>,
    /// See [`conflicts::suspects`].
    pub(super) suspects: Option<String>,
    /// The page and offset of each allocation that the scope holds, by its id.
    held: HashMap<u64, (PageId, u64)>,
    /// The key of the last group, kept so that the next allocates nothing.
    key: Key,
    pub(super) scope: Scope,
    pub(super) pool: Arc<Shared>,
}

impl Binder {
    pub(super) fn new(pool: Arc<Shared>) -> Self {
        Self {
            constants: Constants::default(),
            unzeroed: Vec::new(),
            suspects: None,
            held: HashMap::default(),
            key: Key::default(),
            scope: Scope::new(),
            pool,
        }
    }

    /// Holds the allocation of `buffer`, and returns its page and offset.
    fn hold_allocation(&mut self, buffer: &Buffer) -> Result<(PageId, u64), Error> {
        self.pool.check_owner(buffer)?;
        Ok(match self.held.entry(buffer.handle.id()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                buffer.handle.use_in(&self.scope)?;
                self.unzeroed.extend(buffer.unzeroed());
                let place = buffer.handle.bind();
                *new.insert((place.page_id(), place.offset()))
            }
        })
    }

    /// Holds `buffer`, and returns where it lies.
    pub(super) fn hold(&mut self, buffer: &Buffer) -> Result<WgpuBinding, Error> {
        self.hold_allocation(buffer)?;
        Ok(buffer.whole_place().narrowed(buffer.bound_start(), buffer.len()))
    }

    /// Holds all that `groups` bind, and checks that one dispatch can bind it together.
    pub(super) fn resolve(&mut self, groups: &[&BindGroup]) -> Result<Vec<Resolved>, Error> {
        let mut uses = Vec::with_capacity(groups.iter().map(|it| it.resources.len()).sum());
        let resolved = groups.iter().map(|group| match &group.source {
            Source::Layout(layout) => self.look_up(layout, &group.resources, &mut uses),
            Source::Raw(raw) if group.resources.is_empty() => Ok((raw.clone(), Vec::new())),
            Source::Raw(_) => Err(Error::InvalidState(
                "a bind group that wgpu has created takes no more bindings",
            )),
        });
        let resolved = resolved.collect::<Result<_, _>>()?;
        conflicts::check(&uses)?;
        if self.suspects.is_none() {
            self.suspects = conflicts::suspects(&uses);
        }
        Ok(resolved)
    }

    fn look_up<'a>(
        &mut self,
        layout: &Layout,
        resources: &'a [(u32, Resource)],
        uses: &mut Vec<Use<'a>>,
    ) -> Result<Resolved, Error> {
        let mut offsets = Vec::new();
        self.key.layout = layout.id();
        self.key.ranges.clear();
        for &(binding, ref resource) in resources {
            let (ty, is_dynamic) = layout.buffer_type(binding).unzip();
            let (page, start, further, size) = match resource {
                Resource::Buffer(buffer) => {
                    let (page, start) = self.hold_allocation(buffer)?;
                    check_bindable(buffer, ty, self.pool.storage().device_limits())?;
                    if ty.is_none_or(|ty| ty == BufferBindingType::Storage { read_only: false }) {
                        buffer.check_whole_words()?;
                    }
                    uses.push(Use { buffer, page, ty });
                    (page, start + buffer.bound_start(), 0, bound_size(buffer.len()))
                }
                Resource::Constants(value) => {
                    let stored =
                        self.constants.store(&self.pool.rings, &self.pool.memory, value)?;
                    (stored.ring.page_id(), stored.ring.offset(), stored.offset, stored.size)
                }
            };
            let is_dynamic = is_dynamic == Some(true);
            offsets.extend(is_dynamic.then_some(further as u32));
            let offset = if is_dynamic { start } else { start + further };
            self.key.ranges.push(Range { binding, page, offset, size });
        }
        let group = match self.pool.cache.get(&self.key) {
            Some(group) => group,
            None => self.create(layout, resources)?,
        };
        Ok((group, offsets))
    }

    /// Creates and caches the group whose key `look_up` has just made.
    fn create(
        &mut self,
        layout: &Layout,
        resources: &[(u32, Resource)],
    ) -> Result<wgpu::BindGroup, Error> {
        let pool = &self.pool;
        let buffers = resources.iter().map(|(_, resource)| match resource {
            Resource::Buffer(buffer) => Ok(buffer.handle.bind().resource().clone()),
            Resource::Constants(value) => {
                Ok(self.constants.store(&pool.rings, &pool.memory, value)?.ring.buffer().clone())
            }
        });
        let buffers = buffers.collect::<Result<Vec<_>, Error>>()?;
        let entries = self.key.ranges.iter().zip(&buffers).map(|(range, buffer)| {
            let (offset, size) = (range.offset, wgpu::BufferSize::new(range.size));
            let resource =
                wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
            wgpu::BindGroupEntry { binding: range.binding, resource }
        });
        let entries = &entries.collect::<Vec<_>>();
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries };
        let group = pool.validate(|| pool.storage().device().create_bind_group(&descriptor))?;
        pool.cache.groups().insert(self.key.clone(), group.clone());
        Ok(group)
    }
}

/// wgpu checks this too, but a browser would report it only to the device's error handler.
fn check_bindable(
    buffer: &Buffer,
    ty: Option<BufferBindingType>,
    limits: &wgpu::Limits,
) -> Result<(), Error> {
    let (alignment, name, most) = match ty {
        None => return Ok(()),
        Some(BufferBindingType::Uniform) => (
            limits.min_uniform_buffer_offset_alignment,
            "max_uniform_buffer_binding_size",
            limits.max_uniform_buffer_binding_size,
        ),
        Some(BufferBindingType::Storage { .. }) => (
            limits.min_storage_buffer_offset_alignment,
            "max_storage_buffer_binding_size",
            limits.max_storage_buffer_binding_size,
        ),
    };
    Error::check_aligned(buffer.bound_start(), alignment.into())?;
    Error::check_limit(buffer.len(), name, most)
}
