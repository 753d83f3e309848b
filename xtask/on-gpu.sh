#!/usr/bin/env bash
# Runs what needs a GPU, from the root of a checkout. `cargo xtask gpu FOLDER` puts this script and
# the programs in FOLDER. It needs CUDA 13, compute-sanitizer, Vulkan, PyTorch, CuPy and pytest.
#
#   FOLDER/run [tests] [sanitizer] [replay] [direct] [python] [bench] [traces] [wgpu] [scenarios] [overlap] [sleep]
#              [workloads] [warm] [cupy] [sending] [host] [checked] [candle] [burn] [burn-cuda] [cubecl-cuda] [long]
#
# The last four run only when they are named. `burn` needs `cargo xtask burn build FOLDER`, the next two need
# the same with `--backend cuda`, and `long` needs traces in FOLDER/long.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PAGEWELL_REQUIRE_GPU=1 PYTHONUNBUFFERED=1 PYTHONPATH=$scratch
failed=0
compare=(python3 crates/pagewell-bench/frameworks/side_by_side.py)
scenarios=(two_streams many_streams kv_streams random_sizes random_streams sharded offload padded_batches
  sharded_varlen far_behind spike stream_per_request holes pieces)

run() {
  local start=$SECONDS
  echo "\$ ${*//$here\//}"
  timeout -s KILL 1800 "$@" || { echo "FAILED: $*"; failed=1; }
  echo "($((SECONDS - start)) s)"
}

wheel() { python3 -m pip install -q --no-index --no-deps --upgrade --target "$scratch" "$here"/pagewell-*.whl; }

[ $# -gt 0 ] || set -- tests sanitizer replay direct python bench traces wgpu scenarios overlap sleep workloads warm \
  cupy sending host checked candle
for part in "$@"; do
  case $part in
    tests)
      run "$here/test_cuda" --nocapture --test-threads 1
      run "$here/test_check"
      run "$here/test_card" --nocapture --test-threads 1
      run "$here/test_thread_exit"
      run "$here/hooked"
      run "$here/test_pagewell" sees_one_changed_byte
      run "$here/test_wgpu" --include-ignored --nocapture --test-threads 1
      run "$here/train_cuda"
      run "$here/serve_cuda"
      run "$here/train_wgpu"
      run "$here/staging_speed"
      ;;
    sanitizer)
      # It changes the timing that the `unprotected` races need, and the driver's free memory.
      sanitize=(compute-sanitizer --error-exitcode 1 --print-limit 10)
      # In this test the driver answers "is a stream being captured?" with an error code, which means yes.
      probes=captures_that_begin_at_any_moment_survive
      run "${sanitize[@]}" "$here/test_cuda" -q --test-threads 1 --skip unprotected --skip whole_card --skip $probes
      run "${sanitize[@]}" --report-api-errors no "$here/test_cuda" -q $probes
      run "${sanitize[@]}" "$here/test_thread_exit"
      run "${sanitize[@]}" "$here/train_cuda"
      run "${sanitize[@]}" "$here/serve_cuda"
      ;;
    replay)
      for preset in virtual sliced exclusive size-class; do
        run "$here/pagewell" replay --backend cuda --verify --preset $preset
      done
      run "$here/pagewell" replay --backend wgpu --verify --preset auto
      ;;
    direct) run "$here/pagewell" replay --backend cuda --verify --preset direct ;;
    python) wheel && run python3 -m pytest -q -p no:cacheprovider python/tests ;;
    bench) run "$here/pagewell-bench" --only short,hits --chart docs/images/benchmark.svg ;;
    long) run "$here/pagewell-bench" --only long --long "$here/long" ;;
    traces) run "$here/pagewell-bench" --only short crates/pagewell-bench/traces/*.csv.gz ;;
    wgpu) run "$here/pagewell-bench" --only wgpu ;;
    scenarios)
      run "$here/pagewell-bench" --only scenarios
      for preset in auto sliced exclusive size-class; do
        run "$here/pagewell" replay --backend cuda --verify --passes 0 --preset $preset "${scenarios[@]}"
      done
      ;;
    sleep) run "$here/sleep_speed" ;;
    overlap) run "$here/overlap" ;;
    workloads) wheel && run python3 python/bench/compare.py ;;
    host) wheel && run python3 python/bench/host_memory.py ;;
    checked) wheel && run python3 python/bench/checked.py ;;
    warm) wheel && run python3 python/bench/warm.py ;;
    cupy) wheel && run python3 python/bench/cupy_speed.py ;;
    sending) wheel && run python3 python/bench/sending.py ;;
    candle)
      run "${compare[@]}" "'$here/candle_programs' baseline" "'$here/candle_programs' pagewell"
      run "${compare[@]}" "'$here/candle_programs' pagewell" "env PAGEWELL_CHECK=1 '$here/candle_programs' pagewell"
      run python3 crates/pagewell-bench/frameworks/short_of_room.py "'$here/candle_programs' pagewell"
      ;;
    burn) run "${compare[@]}" "'$here/burn_wgpu_baseline'" "'$here/burn_wgpu_pagewell'" --also server ;;
    burn-cuda)
      sides=("'$here/burn_cuda_baseline'" "'$here/burn_cuda_pagewell'")
      run "${compare[@]}" "${sides[@]}" --also server
      run python3 crates/pagewell-bench/frameworks/least_room.py "${sides[@]}"
      ;;
    cubecl-cuda)
      for side in baseline pagewell; do
        for program in "$here/cubecl_$side"/*; do
          timeout -s KILL 600 "$program" 2>/dev/null
        done | grep ' \.\.\. ok$' | sort >"$scratch/$side"
        echo "$(wc -l <"$scratch/$side") tests pass on $side"
      done
      run test -s "$scratch/baseline"
      run diff /dev/null <(comm -23 "$scratch/baseline" "$scratch/pagewell")
      ;;
    *) echo "there is no part $part"; exit 2 ;;
  esac
done
exit $failed
