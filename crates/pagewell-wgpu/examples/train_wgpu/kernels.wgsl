// Every kernel computes one element of `out`, which has `rows` by `columns`, in each invocation.

struct Args {
    op: u32,
    rows: u32,
    columns: u32,
    inner: u32,
    factor: f32,
    // Both operands are `a`.
    same: u32,
}

@group(0) @binding(0) var<uniform> args: Args;
@group(0) @binding(1) var<storage, OPERAND_ACCESS> a: array<f32>;
@group(0) @binding(2) var<storage, OPERAND_ACCESS> b: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

fn second(i: u32) -> f32 {
    if args.same == 1u {
        return a[i];
    }
    return b[i];
}

fn dot_product(a_start: u32, a_step: u32, b_start: u32, b_step: u32) -> f32 {
    var sum = 0.0;
    for (var k = 0u; k < args.inner; k++) {
        sum += a[a_start + k * a_step] * second(b_start + k * b_step);
    }
    return sum * args.factor;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = id.x;
    if i >= args.rows * args.columns {
        return;
    }
    let row = i / args.columns;
    let column = i % args.columns;
    switch args.op {
        case 0u: { out[i] = dot_product(row * args.inner, 1u, column, args.columns); }
        case 1u: { out[i] = dot_product(row, args.rows, column, args.columns); }
        case 2u: { out[i] = dot_product(row * args.inner, 1u, column * args.inner, 1u); }
        case 3u: { out[i] = select(0.0, a[i], second(i) > 0.0); }
        case 4u: { out[i] = a[i] - second(i); }
        default: { out[i] -= args.factor * a[i]; }
    }
}
