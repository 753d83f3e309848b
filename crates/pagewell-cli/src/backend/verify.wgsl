// Word `i` of the pattern is `seed + i`.

struct Job {
    seed: u32,
    words: u32,
    check: u32,
}

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read_write> data: array<u32>;
// The seed of the last failed check, and a count of its changes.
@group(0) @binding(2) var<storage, read_write> flag: array<atomic<u32>, 2>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    for (var i = id.x; i < job.words; i += groups.x * 64u) {
        if job.check == 0u {
            data[i] = job.seed + i;
        } else if data[i] != job.seed + i {
            if atomicExchange(&flag[0], job.seed) != job.seed {
                atomicAdd(&flag[1], 1u);
            }
            return;
        }
    }
}
