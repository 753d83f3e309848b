//! Creates and maps frames, and controls which devices can reach the mappings.

use std::collections::BTreeMap;
use std::mem::{self, MaybeUninit};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};
use pagewell::storage::StorageError;

use super::page::{CudaPage, CudaResource, Owned};
use crate::context::Context;
use crate::driver::{self, call, check, enter, symbol};
use crate::sync::lock;

/// A network card can reach the frame. NCCL needs both this and `EXPORTABLE` to register a frame.
const RDMA: u8 = 1;
/// The frame can be exported as a file descriptor.
const EXPORTABLE: u8 = 2;
/// The NUMA nodes that are tried for host memory.
const MOST_NODES: i32 = 16;

#[derive(Debug)]
pub(super) struct Frames {
    device: CUdevice,
    shares_host_memory: bool,
    host_node: Option<i32>,
    /// The bits, of `RDMA` and `EXPORTABLE`, that the device advertises and has not yet refused.
    abilities: AtomicU8,
    /// The other devices that can reach the mappings. If a device's context is stored here, the
    /// device can also reach plain pages for as long as that context lives.
    peers: Mutex<BTreeMap<CUdevice, Option<Arc<CudaContext>>>>,
    /// While it is set, a new peer gets only the mappings, and its context is not opened.
    pub(super) adds_only_mappings: AtomicBool,
}

fn has(device: CUdevice, attribute: Attribute) -> bool {
    let mut value = 0;
    // SAFETY: the pointer is to a local. A driver that does not know the attribute leaves it.
    let _ = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
    value != 0
}

/// An attribute by its number, since cudarc names only those of the CUDA version that it is built for.
/// It is `None` if the driver does not know it.
fn numbered_attribute(device: CUdevice, number: u32) -> Option<i32> {
    type Get = unsafe extern "C" fn(*mut i32, u32, CUdevice) -> u32;
    let mut value = 0;
    // SAFETY: that is its signature, and the pointer is to a local.
    let result = unsafe { symbol::<Get>(c"cuDeviceGetAttribute")?(&mut value, number, device) };
    (result == 0).then_some(value)
}

/// The NUMA node nearest to a device, if frames can be made in host memory. They came with CUDA 12.2,
/// as did the attribute for the node. The attribute for the frames themselves came later.
fn host_node(device: CUdevice) -> Option<i32> {
    const HOST_NUMA_ID: u32 = 134;
    const MAPS_HOST_NUMA: u32 = 141;
    let is_able = numbered_attribute(device, MAPS_HOST_NUMA).map_or(cfg!(unix), |it| it != 0);
    numbered_attribute(device, HOST_NUMA_ID).filter(|_| is_able).map(|node| node.max(0))
}

fn location(device: CUdevice) -> sys::CUmemLocation {
    let fields = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device];
    // SAFETY: in every CUDA version it is a type and then an id, although the fields' names differ.
    unsafe { mem::transmute(fields) }
}

/// Lets `devices` read and write addresses that are mapped. Other devices keep the access that they have.
pub(super) fn set_access(
    address: u64,
    size: u64,
    devices: impl IntoIterator<Item = CUdevice>,
) -> Result<(), StorageError> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let describe = |device| sys::CUmemAccessDesc { location: location(device), flags };
    let access: Vec<_> = devices.into_iter().map(describe).collect();
    // SAFETY: the array has that length, and the driver refuses addresses that are not mapped.
    unsafe { call!(cuMemSetAccess(address, size as usize, access.as_ptr(), access.len())) }
}

impl Frames {
    pub(super) fn of(device: CUdevice) -> Self {
        let stated = [
            (RDMA, Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            (
                EXPORTABLE,
                Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            ),
        ];
        let abilities =
            stated.iter().filter(|(_, attribute)| has(device, *attribute)).map(|(bit, _)| bit);
        let (peers, adds_only_mappings) = Default::default();
        let shares_host_memory = has(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED);
        Self {
            device,
            shares_host_memory,
            host_node: host_node(device),
            abilities: AtomicU8::new(abilities.sum()),
            peers,
            adds_only_mappings,
        }
    }

    /// The bytes that the device has free. The context must be current. Returns `None` for a device
    /// that shares the host's memory, because its figure counts the host's page cache as used.
    pub(super) fn free_memory(&self) -> Option<u64> {
        if self.shares_host_memory {
            return None;
        }
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.ok().map(|()| free as u64)
    }

    /// The smallest unit of mapping, or `None` if the device cannot map memory.
    pub(super) fn granularity(&self) -> Option<u64> {
        let (mut bytes, least) =
            (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        let maps =
            has(self.device, Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
        // SAFETY: the pointers are to locals.
        let ask = || unsafe {
            call!(cuMemGetAllocationGranularity(&mut bytes, &self.properties(0), least))
        };
        maps.then(ask)?.ok().map(|()| bytes as u64)
    }

    #[cfg(unix)]
    pub(super) fn check_exportable(&self) -> Result<(), StorageError> {
        let lacks = StorageError::Unsupported(
            "sharing mapped memory on this device; use the preset `sliced`",
        );
        (self.abilities.load(Ordering::Relaxed) & EXPORTABLE != 0).then_some(()).ok_or(lacks)
    }

    fn properties(&self, abilities: u8) -> sys::CUmemAllocationProp {
        // SAFETY: zero is valid for every field.
        let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(self.device);
        properties.allocFlags.gpuDirectRDMACapable = (abilities & RDMA != 0).into();
        if abilities & EXPORTABLE != 0 {
            properties.requestedHandleTypes =
                sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        properties
    }

    /// Creates a frame with as many abilities as the driver allows. WSL2 advertises some abilities
    /// that it then refuses, so this retries with fewer.
    pub(super) fn create(&self, size: u64) -> Result<CudaPage, StorageError> {
        let (stated, mut handle, mut outcome) = (self.abilities.load(Ordering::Relaxed), 0, Ok(()));
        for abilities in (0..=stated).rev().filter(|abilities| abilities & !stated == 0) {
            // SAFETY: the pointers are to locals.
            outcome = unsafe {
                call!(cuMemCreate(&mut handle, size as usize, &self.properties(abilities), 0))
            };
            match outcome {
                Err(StorageError::Failed(_)) => continue,
                Err(_) => {}
                Ok(()) => self.abilities.store(abilities, Ordering::Relaxed),
            }
            break;
        }
        outcome.map(|()| CudaPage(Owned::Frame { handle, size }))
    }

    pub(super) fn can_lie_on_host(&self) -> bool {
        self.host_node.is_some()
    }

    /// Creates a frame in the host memory that is nearest to the device or, if that is full, on another
    /// NUMA node.
    pub(super) fn create_on_host(&self, size: u64) -> Result<CudaPage, StorageError> {
        const REFUSED: StorageError = StorageError::Unsupported("frames in host memory");
        let nearest = self.host_node.ok_or(REFUSED)?;
        let exportable = self.abilities.load(Ordering::Relaxed) & EXPORTABLE;
        let create = |node| match self.create_on_node(node, size, exportable) {
            Err(StorageError::Failed(_)) => self.create_on_node(node, size, 0),
            outcome => outcome,
        };
        match create(nearest) {
            Err(StorageError::Failed(_)) => Err(REFUSED),
            Err(StorageError::OutOfMemory) => {
                let mut others = (0..MOST_NODES).filter(|&node| node != nearest);
                others.find_map(|node| create(node).ok()).ok_or(StorageError::OutOfMemory)
            }
            outcome => outcome,
        }
    }

    fn create_on_node(
        &self,
        node: i32,
        size: u64,
        abilities: u8,
    ) -> Result<CudaPage, StorageError> {
        type Create = unsafe extern "C" fn(*mut u64, usize, *const u8, u64) -> CUresult;
        const HOST_NUMA: i32 = 3;
        // An older cudarc has no name for this type of location, so it must not be put in its enum.
        let (mut properties, mut handle) = (MaybeUninit::new(self.properties(abilities)), 0);
        // SAFETY: the location is a type and an id, that is the function's signature, and the pointers
        // are to locals.
        let result = unsafe {
            (&raw mut (*properties.as_mut_ptr()).location)
                .cast::<[i32; 2]>()
                .write([HOST_NUMA, node]);
            symbol::<Create>(c"cuMemCreate").map_or(CUresult::CUDA_ERROR_NOT_FOUND, |create| {
                create(&mut handle, size as usize, properties.as_ptr().cast(), 0)
            })
        };
        check("cuMemCreate", result).map(|()| CudaPage(Owned::Frame { handle, size }))
    }

    pub(super) fn map(
        &self,
        range: &CudaResource,
        offset: u64,
        frames: &[&CudaPage],
    ) -> Result<(), StorageError> {
        let (start, mut mapped) = (range.at(offset, 0)?, 0);
        let outcome = frames.iter().try_for_each(|frame| {
            let Owned::Frame { handle, size } = frame.0 else {
                return Err(StorageError::Failed("only frames can be mapped".into()));
            };
            let address = range.at(offset + mapped, size)?;
            // SAFETY: the addresses lie in our range, and the driver refuses any that are taken.
            unsafe { call!(cuMemMap(address, size as usize, 0, handle, 0)) }
                .map(|()| mapped += size)
        });
        let devices: Vec<_> = lock(&self.peers).keys().copied().chain([self.device]).collect();
        let outcome = outcome.and_then(|()| set_access(start, mapped, devices));
        if outcome.is_err() && mapped > 0 {
            // SAFETY: these addresses were mapped just now, and nothing uses them yet.
            let _ = unsafe { sys::cuMemUnmap(start, mapped as usize) };
        }
        outcome
    }

    /// Gives a device peer access to all plain pages and to later mappings. Existing mappings need
    /// a separate `set_access` each.
    pub(super) fn add_peer(&self, own: &Context, ordinal: usize) -> Result<(), StorageError> {
        let (device, mut reaches) = (driver::device(ordinal)?, 0);
        if device == self.device {
            return Ok(());
        }
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceCanAccessPeer(&mut reaches, device, self.device)) }?;
        if reaches == 0 {
            return Err(StorageError::Unsupported("access from that device"));
        }
        if self.adds_only_mappings.load(Ordering::Relaxed) {
            lock(&self.peers).entry(device).or_default();
            return Ok(());
        }
        // Enter our context first, so that opening the peer's leaves the thread's context
        // unchanged.
        let (_own, peer) = (own.enter()?, driver::open(ordinal)?);
        let _entered = enter(&peer)?;
        // SAFETY: both contexts are alive.
        match unsafe { sys::cuCtxEnablePeerAccess(own.get()?.cu_ctx(), 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            result => check("cuCtxEnablePeerAccess", result)?,
        }
        lock(&self.peers).insert(device, Some(peer.clone()));
        Ok(())
    }
}
