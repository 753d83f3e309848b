//! Sequences that once failed.

use pagewell_testkit::{Reach, Sequence};

fn run(text: &str) -> Reach {
    text.parse::<Sequence>().unwrap().run().unwrap()
}

#[test]
fn a_request_that_its_second_attempt_serves_takes_one_block() {
    // One of these refuses the stitch that follows the new frame.
    for calls in 0..4 {
        let reach = run(&format!(
            "
            device tight
            config preset = 'virtual'
            reserve size=4194304
            reserve size=4194304
            reserve size=4194304
            reserve size=4194304
            drop item=0
            drop item=1
            fail item={calls} kind=2
            reserve size=10485760
        "
        ));
        assert_eq!(reach.allocations, 5);
    }
}

#[test]
fn a_stitch_that_starts_and_ends_in_one_frame_does_not_serve_its_bytes_twice() {
    let reach = run("
        device tight
        config [[pool]]
        config type = 'virtual'
        reserve size=2621440
        reserve size=524288
        reserve size=3145728
        drop item=0
        drop item=1
        reserve size=5767168
        drop item=0
        drop item=0
        reserve size=8388608
    ");
    assert!(reach.stitches > 0);
}

#[test]
fn adopted_memory_that_the_request_itself_lets_go_counts_as_room() {
    let reach = run("
        device tight
        config preset = 'auto'
        quiet
        adopt size=1
        drop
        reserve size=262144
        drop
        step
        reserve size=50331647
    ");
    assert_eq!(reach.allocations, 3);
}

#[test]
fn adopted_memory_goes_back_to_the_device_before_a_request_fails() {
    let reach = run("
        device tight
        config preset = 'sliced'
        adopt size=1
        drop
        reserve size=50331648
    ");
    assert_eq!(reach.allocations, 2);
}

#[test]
fn new_frames_that_join_two_holes_are_enough_for_the_stitch_that_asked_for_them() {
    let reach = run("
        device roomy
        config preset = 'virtual'
        reserve size=4456448 stream=2
        reserve size=6553600
        record item=56 scope=1
        reserve size=8650752 stream=3 label=1
        drop item=4
        drop item=47
        reserve size=5242880 stream=3
        reserve size=1310720 stream=3
        reserve size=6815744 stream=3
        clone item=121
        limit size=48234496
        reserve size=1310720 stream=1
        drop item=191
        reserve size=10223616
        drop item=183
        reserve size=1310720
        lock item=250
        drop item=173
        reserve size=5242880
        record item=173 scope=1
        drop item=92
        reserve size=1310720 stream=3
        drop
        drop item=35
        drop item=44
        drop item=3
        reserve size=10747904 stream=1
        drop item=234
        lock item=152
        reserve size=1310720 scope=1
        drop item=189
        drop item=92
        try-reserve size=4194304 scope=2
        discard scope=1
        drop item=228
        reserve size=9961472 stream=2 label=2
        reserve size=10485760 stream=3 align=512 label=1
        reserve size=10485760 stream=3 label=1
    ");
    assert_eq!(reach.allocations, 17);
}

#[test]
fn every_call_that_finds_finished_work_restores_the_cap() {
    for call in ["compact size=0", "capture", "reserve size=1 stream=2", "cleanup"] {
        let reach = run(&format!(
            "
            device roomy
            config pool = [{{ type = 'exclusive', up_to = 256 }}, {{ type = 'exclusive' }}]
            config cleanup = {{ every = 3 }}
            cap size=6000000
            reserve size=4194304
            reserve size=4194304
            reserve size=1 stream=2
            use item=0 stream=1
            use item=1 stream=1
            drop
            drop
            drop
            step
            {call}
        "
        ));
        assert!(reach.allocations >= 3);
    }
}

#[test]
fn a_start_that_fails_after_mapping_leaves_only_what_cannot_be_unmapped() {
    let text = "
        device roomy
        config [[pool]]
        config type = 'virtual'
        config up_to = '512KiB'
        config preallocate = '1MiB'
        config [[pool]]
        config type = 'virtual'
        config preallocate = '4MiB'
    ";
    let reach = text.parse::<Sequence>().unwrap().run_with_every_fault().unwrap();
    assert!(reach.faults > 0);
}

#[test]
fn a_report_leaves_out_the_cache_that_a_cap_takes_away() {
    let reach = run("
        device fine
        config preset = 'virtual'
        reserve size=4096
        reserve size=4096
        reserve size=4096
        clone item=216
        reserve size=1
        reserve size=4096
        cap
        drop
        reserve size=118783
        drop item=82
        drop item=92
        drop item=74
        drop item=180
        reserve size=8176
        reserve size=13924
        reserve size=69631 persistent=1 label=1
        share item=97
        reserve size=94208 label=1
        reserve size=229376 persistent=1
        drop item=233
        limit size=331775
        drop item=100
        drop item=29
        reserve size=88362
    ");
    assert!(reach.allocations >= 10);
}

#[test]
fn a_new_page_that_goes_unused_is_kept_where_its_release_would_wait() {
    let reach = run("
        device dated
        config preset = 'auto'
        config ceiling = 'none'
        quiet
        reserve size=1
        reserve size=1024 align=65536
    ");
    assert_eq!(reach.allocations, 2);
}

#[test]
fn a_growth_that_is_refused_in_its_second_vacancy_leaves_no_cache() {
    let reach = run("
        device roomy
        config preset = 'virtual'
        reserve size=268435456 stream=1
        reserve size=268435455 stream=3
        drop item=84
        reserve size=3407872
        reserve size=52441 stream=3 label=1
        reserve size=8375680 label=2
        reserve size=4194304 stream=3
        reserve size=16777215 stream=1 label=2
        reserve size=786431 label=2
        drop item=84
        reserve size=2883583 stream=3 align=65536
        reserve size=2
        reserve size=10485760
        reserve size=19321 stream=2 label=2
        reserve size=8388352 stream=2
        drop item=232
        compact size=5394560
        reserve size=3923200 stream=2 label=2
        reserve size=131071 stream=1
        reserve size=1929088 stream=1
        reserve size=1156 stream=1
        cleanup
        try-reserve size=3310848
        reserve size=13924 stream=3
        reserve size=1681 label=2
        cleanup
        reserve size=536870912 stream=2
        reserve size=6029312 stream=1
        reserve size=14680063 stream=3
        drop item=22
        reserve size=1428096 stream=3
        reserve size=19600 stream=3
        reserve size=1048575 stream=2
        reserve size=8388607 align=32
        reserve size=2623104 stream=1
        drop item=206
        drop item=15
        reserve size=9961473 stream=3 label=1
        reserve size=9437184
        reserve size=12582656 stream=2
        reserve size=8126208 stream=3 label=1
        reserve size=8650752 stream=1 label=1
        reserve size=9961471 stream=1
        reserve size=12320768
        reserve size=6291455
        reserve size=12582911 stream=1
        reserve size=2359040 stream=1
        reserve size=11534080 stream=1
        reserve size=2853632 stream=3 label=1
        reserve size=8912896 stream=2
        reserve size=4194305 align=1024
        reserve size=4194048 stream=2 label=1
        reserve size=11010048 label=2
        reserve size=268435200 stream=2
        reserve size=6553599 stream=1 label=1
        reserve size=5505023 stream=2
        reserve size=12582913 stream=1
        reserve size=536870912 stream=3
    ");
    assert!(reach.allocations >= 42);
}

#[test]
fn a_move_to_a_block_of_another_size_is_counted() {
    let reach = run("
        device vast
        config preset = 'sliced'
        config ceiling = 'none'
        quiet
        reserve size=520093696 scope=2
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080
        reserve size=83886080 persistent=1
        reserve size=335544320 scope=1
        drop item=140
        reserve size=385875968 align=4096 scope=2
        submit scope=2
        compact size=18446744073709551615
    ");
    assert!(reach.allocations_moved > 0);
}

#[test]
fn a_lower_limit_evicts_the_frames_that_a_growable_buffer_leaves_meanwhile() {
    let reach = run("
        device vast
        config preset = 'virtual'
        quiet
        try-reserve size=167772161 stream=1
        reserve size=169 stream=1
        reserve size=671088639 stream=3 persistent=1
        try-reserve size=134217728 stream=2
        reserve size=469762048 stream=2
        reserve size=402653183 stream=1 label=2
        reserve size=536870913 stream=3 persistent=1
        reserve size=671088384 stream=1 kind=1
        growable size=3087007744 stream=1
        drop item=138
        drop item=124
        drop item=177
        drop item=64
        reserve size=7936 stream=3 label=2
        reserve size=16 label=1
        resize item=57 size=10000
        drop item=99
        use item=201 stream=3
        drop item=118
        drop item=188
        reserve size=512950272 stream=1
        limit size=805371904
    ");
    assert!(reach.allocations >= 12);
}

#[test]
fn a_request_that_is_about_to_fail_waits_for_a_hole_in_another_pool() {
    let reach = run("
        device dated
        config ceiling = 1.0
        config [[pool]]
        config type = 'exclusive'
        config borrow = 2.0
        config up_to = '524289B'
        config [[pool]]
        config type = 'sliced'
        quiet
        reserve size=5257216
        reserve size=12582912
        reserve size=10485759 stream=1
        reserve size=262144
        reserve size=1
        reserve size=262144
        drop item=223
        clone item=71
        reserve size=4194305
        reserve
        reserve size=2897920 stream=1
        reserve size=262144
        drop item=47
        reserve size=1
        limit size=51448192
        drop item=145
        reserve size=1685504
        reserve size=1
        reserve
        clone item=37
        drop item=254
        reserve
        reserve size=8650753
        reserve size=262144
        lock item=199
        drop item=181
        drop item=15
        reserve size=11010047
        drop item=70
        slice item=193 size=2580864
        drop item=68
        lock item=254
        reserve size=512 stream=2
        drop item=127
        reserve size=2358784 stream=2
        drop item=164
        drop item=190
        slice item=101
        reserve size=4306944 stream=3 label=1
        reserve size=10609 label=2
        lock item=195
        drop item=129
        try-reserve size=3 stream=1 label=2
        reserve size=5505023 stream=2
        reserve size=1439488 stream=3 align=131072
        reserve size=2097151 stream=2 label=2
        drop item=61
        drop item=16
        drop item=195
        reserve size=16384 label=2
        lock item=158
        drop item=201
        drop item=238
        reserve size=7602175 stream=2
        drop item=246
        reserve size=3931648 label=2
        drop item=235
        drop item=232
        drop item=156
        reserve size=6561
        drop item=195
        reserve size=63 stream=1 label=2
        reserve size=7768832 stream=1
        drop item=123
        drop item=197
        drop item=217
        drop item=45
        drop item=85
        drop item=244
        drop item=255
        try-reserve size=11272193 stream=1
        drop item=29
        reserve size=65537 stream=2 label=2
        reserve size=14161 stream=2 label=2
        drop item=147
        drop item=235
        reserve size=12582911 stream=3 align=1
        reserve size=20449 stream=2
        reserve size=7602176 stream=1 label=2
        drop item=248
        lock item=209
        drop item=82
        drop item=3
        allow-undeclared
        drop item=168
        drop item=40
        reserve size=16777215 stream=1 label=2
        drop item=119
        reserve size=6091008
        reserve size=32041 stream=1 label=1
    ");
    assert!(reach.allocations >= 38);
}

#[test]
fn the_wait_in_which_a_runtime_frees_adopted_memory_is_its_own() {
    let reach = run("
        device dated
        adopt size=262144
        drop
        step
        reserve size=262144
    ");
    assert!(reach.allocations >= 1);
}

#[test]
fn the_room_to_align_a_request_counts_towards_the_ceiling() {
    let reach = run(r#"
        device roomy
        config preset = "size-class"
        config ceiling = 1.0
        quiet
        reserve size=262144
        reserve size=262144
        reserve size=1
        reserve size=262144
        reserve size=262144
        reserve size=8388609 stream=1
        reserve size=262144
        reserve size=2097152
        reserve size=262144
        reserve size=262144
        reserve size=262144
        reserve size=14680063
        reserve size=262144
        drop
        reserve size=8923264 stream=3
        reserve size=8746752 stream=2 label=2
        reserve size=1310464 stream=3 label=2
        reserve size=536870656 stream=1
        drop item=1
        drop item=212
        drop item=94
        drop item=164
        drop item=175
        drop item=231
        drop item=228
        reserve size=6894336 stream=2
        reserve stream=2
        reserve size=11009792 stream=2 align=65536
        reserve size=12582913 stream=1
        drop item=247
        drop item=216
        reserve size=16776960 stream=2 label=2
        drop item=158
        drop item=54
        reserve size=130816 stream=3
        try-reserve size=2097153 stream=1
        reserve size=7
        drop item=32
        reserve size=268435200 stream=3 align=4194304
    "#);
    assert!(reach.allocations >= 25);
}

#[test]
fn memory_that_is_kept_for_small_requests_is_used_before_the_ceiling_is_passed() {
    let reach = run(r#"
        device vast
        config preset = "auto"
        config ceiling = 1.0
        config [cleanup]
        config every = 7
        limit size=1224736768
        reserve size=469762048
        drop
        reserve size=1
        reserve size=16777216
        reserve size=402653184
    "#);
    assert_eq!((reach.allocations, reach.past_ceiling), (4, 0));
}
