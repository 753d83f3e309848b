//! The names that cubecl-cuda takes from cubecl-llvm, with no compiler behind them.
//!
//! The real crate downloads LLVM while it builds. With its feature `cpp`, cubecl-cuda compiles
//! through NVRTC and calls none of this. Only our benchmarks and tests use this crate.

use cubecl_core::ir::nvidia::SmArch;
use cubecl_server::compiler::CompilationError;
use cubecl_server::kernel::BufferIOAttr;

#[derive(Clone, Debug)]
pub enum LlvmTarget {
    Nvptx,
}

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

impl PlironCompiler {
    pub fn compile<K>(&self, _: K, _: &PlironOptions) -> Result<PlironArtifact, CompilationError> {
        unimplemented!("this build has no LLVM; turn on the feature `cpp` of cubecl-cuda")
    }

    pub fn lang_tag(&self) -> &'static str {
        "none"
    }
}

#[derive(Default)]
pub struct PlironOptions {
    pub arch: Option<()>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<nvptx::ptx_version::PtxVersion>,
    pub grid_constants: bool,
}

#[non_exhaustive]
pub enum PlironArtifact {
    NvptxCode(NvptxModule),
}

#[derive(Debug)]
pub struct NvptxModule {
    pub ir: String,
    pub ptx: Vec<std::ffi::c_char>,
    pub io: Vec<BufferIOAttr>,
    pub shared_memory_size: usize,
}

pub mod nvptx {
    pub mod ptx_version {
        #[derive(Clone, Copy, Debug)]
        pub struct PtxVersion(i32);

        impl PtxVersion {
            pub fn for_driver(version: i32) -> Option<Self> {
                Some(Self(version))
            }
        }

        impl std::fmt::Display for PtxVersion {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    }
}

pub mod shared {
    pub mod lowered_features {
        pub enum GpuTarget {
            Nvptx,
        }

        pub fn restrict_features<P>(_: &mut P, _: GpuTarget) {}
    }
}
