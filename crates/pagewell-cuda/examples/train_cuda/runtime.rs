//! A small tensor runtime on CUDA kernels and cuBLAS.

use std::sync::Arc;

use anyhow::Result;
use pagewell_cuda::cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t};
use pagewell_cuda::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use pagewell_cuda::{CudaBuffer, CudaPool, PoolStream};

pub const KERNELS: &str = r#"
extern "C" __global__ void elementwise(int op, int len, float factor, const float* a, const float* b, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) out[i] = op == 0 ? (b[i] > 0 ? a[i] : 0) : a[i] - factor * b[i];
}"#;

/// A matrix in row-major order.
pub struct Tensor {
    pub data: CudaBuffer<f32>,
    pub rows: usize,
    pub columns: usize,
}

/// A stream, and all that is needed to compute on it.
pub struct Lane {
    pub stream: Arc<CudaStream>,
    /// `None` allocates each tensor from the driver.
    pool: Option<PoolStream>,
    blas: CudaBlas,
    kernel: CudaFunction,
}

impl Lane {
    pub fn new(
        stream: Arc<CudaStream>,
        pool: Option<&CudaPool>,
        kernel: &CudaFunction,
    ) -> Result<Self> {
        Ok(Self {
            pool: pool.map(|pool| pool.on(&stream)).transpose()?,
            blas: CudaBlas::new(stream.clone())?,
            stream,
            kernel: kernel.clone(),
        })
    }

    /// The caller writes every element.
    fn empty(&self, rows: usize, columns: usize) -> Result<Tensor> {
        // SAFETY: any bytes are a valid `f32`.
        let data = unsafe {
            match &self.pool {
                Some(pool) => pool.alloc(rows * columns)?,
                None => self.stream.alloc(rows * columns)?.into(),
            }
        };
        Ok(Tensor { data, rows, columns })
    }

    pub fn upload(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        let mut tensor = self.empty(rows, values.len() / rows)?;
        match &self.pool {
            Some(pool) => {
                self.stream.memcpy_htod(&pool.pool().pinned_from(values)?, &mut tensor.data)?
            }
            None => self.stream.memcpy_htod(values, &mut tensor.data)?,
        }
        Ok(tensor)
    }

    /// `factor` times the product of two matrices, each transposed if its flag says so.
    pub fn multiply(
        &self,
        (a, flip_a): (&Tensor, bool),
        (b, flip_b): (&Tensor, bool),
        factor: f32,
    ) -> Result<Tensor> {
        let (rows, inner) = if flip_a { (a.columns, a.rows) } else { (a.rows, a.columns) };
        let mut out = self.empty(rows, if flip_b { b.rows } else { b.columns })?;
        let operation = |flip| {
            if flip { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
        };
        // cuBLAS is column-major, so it computes the transpose: `b` times `a`.
        let config = GemmConfig {
            transa: operation(flip_b),
            transb: operation(flip_a),
            m: out.columns as i32,
            n: rows as i32,
            k: inner as i32,
            alpha: factor,
            lda: b.columns as i32,
            ldb: a.columns as i32,
            beta: 0.0,
            ldc: out.columns as i32,
        };
        // SAFETY: the sizes are those of the three buffers.
        unsafe { self.blas.gemm(config, &b.data, &a.data, &mut out.data) }?;
        Ok(out)
    }

    /// `a` where `b` is positive, and zero elsewhere.
    pub fn gate(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.elementwise(0, 0.0, a, b)
    }

    /// `a` less `factor` times `b`.
    pub fn subtract(&self, a: &Tensor, factor: f32, b: &Tensor) -> Result<Tensor> {
        self.elementwise(1, factor, a, b)
    }

    fn elementwise(&self, op: i32, factor: f32, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        // A launch does not tell its arguments which stream it is on.
        if let Some(pool) = &self.pool {
            a.data.use_on(pool)?;
            b.data.use_on(pool)?;
        }
        let (mut out, len) = (self.empty(a.rows, a.columns)?, a.data.len() as i32);
        let mut launch = self.stream.launch_builder(&self.kernel);
        launch.arg(&op).arg(&len).arg(&factor).arg(&a.data).arg(&b.data).arg(&mut out.data);
        // SAFETY: the arguments match the kernel's, and the three buffers have `len` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len as u32)) }?;
        Ok(out)
    }
}
