//! The context of a storage, which may be opened only at its first use.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, sys};
use pagewell::storage::StorageError;

use crate::Stream;
use crate::driver::{self, Entered, enter};

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) ordinal: usize,
    pub(crate) device: sys::CUdevice,
    opened: OnceLock<Arc<CudaContext>>,
}

impl Context {
    pub(crate) fn of(context: &Arc<CudaContext>) -> Self {
        Self {
            ordinal: context.ordinal(),
            device: context.cu_device(),
            opened: context.clone().into(),
        }
    }

    pub(crate) fn primary(ordinal: usize) -> Result<Self, StorageError> {
        Ok(Self { ordinal, device: driver::device(ordinal)?, opened: OnceLock::new() })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.opened.get().is_some()
    }

    pub(crate) fn is_primary(&self) -> bool {
        self.opened.get().is_none_or(|context| context.is_primary())
    }

    pub(crate) fn get(&self) -> Result<&Arc<CudaContext>, StorageError> {
        match self.opened.get() {
            Some(context) => Ok(context),
            None => driver::open(self.ordinal).map(|context| self.opened.get_or_init(|| context)),
        }
    }

    pub(crate) fn enter(&self) -> Result<Entered, StorageError> {
        enter(self.get()?)
    }

    /// Enters the context of `stream`, or the storage's if the stream does not name one. A built-in
    /// handle refers to a stream of whichever context is current.
    pub(crate) fn enter_for(&self, stream: &Stream) -> Result<Entered, StorageError> {
        stream.context().map_or_else(|| self.enter(), |context| enter(context))
    }
}
