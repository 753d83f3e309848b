//! A request, with the answers of the router.

use crate::request::Request;

/// A request that has been routed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask<'a> {
    pub(crate) request: &'a Request<'a>,
    pub(crate) lane: u32,
    pub(crate) pool: usize,
    /// The bytes to ask the pool for: aligned, and with room to align further.
    pub(crate) size: u64,
}
