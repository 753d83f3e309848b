// The crates for every version of wgpu share these tests, which know each by one name.
#[cfg(wgpu = "29")]
extern crate pagewell_wgpu_29 as pagewell_wgpu;
#[cfg(wgpu = "30")]
extern crate pagewell_wgpu_30 as pagewell_wgpu;
