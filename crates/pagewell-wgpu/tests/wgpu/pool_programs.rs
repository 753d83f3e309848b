//! Random programs on a `WgpuPool` give the bytes that a model on the host gives. They count on
//! zeros, submit encoders in any order or never, write ahead of open encoders, and keep bind groups
//! whose buffers they have dropped.

use pagewell::Preset;
use pagewell_wgpu::{BindGroup, Buffer, Encoder};

use crate::gpu::{PRESETS, storage};
use crate::kernels::{Kernel, Rig};

const PROGRAMS: u64 = 100;
const STEPS: usize = 150;
const SIZES: [u64; 4] = [16, 256, 4096, 1 << 20];

/// A buffer, and the index of its first four words in the model.
#[derive(Clone)]
struct Known(Buffer, usize);

enum Command {
    Accumulate { addend: u32, source: usize, sum: usize },
    Copy { from: usize, to: usize },
    Write { value: u32, to: usize },
}

fn head(known: &Known) -> Buffer {
    known.0.slice(..16).unwrap()
}

fn submit(rig: &Rig, words: &mut [[u32; 4]], (encoder, commands): (Encoder, Vec<Command>)) {
    rig.pool.submit([encoder]).unwrap();
    for command in commands {
        match command {
            Command::Accumulate { addend, source, sum } => {
                words[sum] = std::array::from_fn(|at| {
                    words[sum][at]
                        .wrapping_mul(3)
                        .wrapping_add(words[source][at])
                        .wrapping_add(addend)
                })
            }
            Command::Copy { from, to } => words[to] = words[from],
            Command::Write { value, to } => words[to] = [value; 4],
        }
    }
}

fn run(rig: &Rig, kernel: &Kernel, seed: u64) {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut below = move |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let mut words = vec![[0; 4]; 5];
    let mut buffers = [0, 1, 2, 3, 4].map(|at| Known(rig.pool.buffer(16).unwrap(), at));
    let fresh = || (rig.pool.encoder(), Vec::new());
    let mut encoders = [(); 3].map(|()| fresh());
    let mut groups: Vec<(BindGroup, u32, usize, usize)> = Vec::new();
    let check = |known: &Known, words: &[[u32; 4]]| {
        let bytes = rig.pool.read(&head(known)).unwrap();
        assert_eq!(bytes, bytemuck::cast_slice(&words[known.1]), "program {seed}");
    };
    for _ in 0..STEPS {
        let (slot, open, value) = (below(5), &mut encoders[below(3)], below(1000) as u32);
        let (buffer, other) = (buffers[slot].clone(), buffers[(slot + 1 + below(4)) % 5].clone());
        let size = SIZES[below(SIZES.len())];
        match below(24) {
            0..5 => {
                buffers[slot] = Known(rig.pool.buffer(size).unwrap(), words.len());
                words.push([0; 4]);
            }
            5..7 => {
                rig.pool.write(&buffer.0, bytemuck::cast_slice(&[value; 4])).unwrap();
                words[buffer.1] = [value; 4];
            }
            7..9 => {
                groups.push((kernel.group(value, &other.0, &buffer.0), value, other.1, buffer.1))
            }
            9..13 if !groups.is_empty() => {
                let (ref group, addend, source, sum) = groups[below(groups.len())];
                kernel.record(&mut open.0, group).unwrap();
                open.1.push(Command::Accumulate { addend, source, sum });
            }
            13 => {
                open.0.copy(&head(&other), &buffer.0).unwrap();
                open.1.push(Command::Copy { from: other.1, to: buffer.1 });
            }
            14..16 => {
                let (temporary, to) = (open.0.temporary(size).unwrap(), words.len());
                words.push([0; 4]);
                open.0.write(&temporary, bytemuck::cast_slice(&[value; 4])).unwrap();
                kernel.record(&mut open.0, &kernel.group(1, &temporary, &buffer.0)).unwrap();
                open.1.push(Command::Write { value, to });
                open.1.push(Command::Accumulate { addend: 1, source: to, sum: buffer.1 });
            }
            16..19 => submit(rig, &mut words, std::mem::replace(open, fresh())),
            19..21 => match below(5) {
                0 => *open = fresh(),
                1 => open.0.finish().unwrap(),
                2 => rig.pool.trim().unwrap(),
                3 => _ = rig.pool.memory().compact(u64::MAX).unwrap(),
                _ => groups.truncate(groups.len() / 2),
            },
            _ => check(&buffer, &words),
        }
    }
    encoders.into_iter().for_each(|open| submit(rig, &mut words, open));
    buffers.iter().for_each(|buffer| check(buffer, &words));
}

#[test]
fn random_programs_agree_with_a_model() {
    for (first, preset) in (0..).zip(PRESETS) {
        let rig = Rig::new(&storage(), preset);
        let derived = Kernel::new(&rig.pool, preset != Preset::Sliced, true);
        for seed in (first..PROGRAMS).step_by(PRESETS.len()) {
            run(&rig, if seed % 2 == 0 { &rig.kernel } else { &derived }, seed);
        }
        rig.pool.trim().unwrap();
        assert_eq!(rig.pool.memory().totals().bytes_reserved, 0, "{preset}");
    }
}
