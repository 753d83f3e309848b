//! The allocators, each set up as its own users would.

mod cubecl;
mod offset;
mod ours;
mod plain_wgpu;

pub use self::cubecl::Cubecl;
pub use self::offset::Offset;
pub use self::ours::Pagewell;
pub use self::plain_wgpu::{PlainWgpu, best_adapter, plain_buffer};
