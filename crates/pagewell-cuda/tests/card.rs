//! Processes share a card: idle cleanup and neighbours, in the shared pool. No kernel is launched, so
//! `cargo xtask test` also runs this on a mock of the driver.
//!
//! Each test starts copies of this program as jobs, and sends them one command at a time.

#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use pagewell::{ComputeStorage, MemoryConfiguration, MemoryKind};
use pagewell_cuda::cudarc::driver::sys;
use pagewell_cuda::{CudaPool, captures_are_announced};

/// The job. It answers on standard error, which the test harness leaves alone.
#[test]
#[ignore = "the other tests run it"]
fn job() {
    let Ok(config) = env::var("JOB_CONFIG") else { return };
    CudaPool::configure_shared(0, MemoryConfiguration::from_toml(&config).unwrap()).unwrap();
    let context = pagewell_cuda::context(0).unwrap();
    let (pool, stream) = (CudaPool::shared(&context).unwrap(), context.new_stream().unwrap());
    let (on, memory) = (pool.on(&stream).unwrap(), pool.memory());
    let limits = memory.storage().limits(MemoryKind::DEFAULT).unwrap();
    let card = limits.capacity.unwrap();
    let (mut live, mut capture) = (Vec::new(), None);
    for command in std::io::stdin().lines() {
        match &*command.unwrap() {
            "announce" => captures_are_announced(true),
            "take" => {
                // SAFETY: the memory is never read.
                let part = |_| unsafe { on.alloc::<u8>(card as usize / 20) };
                live = (0..12).map(part).collect::<Result<_, _>>().unwrap_or_default();
            }
            "free" => {
                live.clear();
                stream.synchronize().unwrap();
            }
            "begin" => capture = Some(on.begin_capture().unwrap()),
            "end" => drop(capture.take().unwrap().finish().unwrap()),
            "begin unannounced" => {
                let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
                stream.begin_capture(mode).unwrap();
            }
            "end unannounced" => {
                let mut graph = std::ptr::null_mut();
                // SAFETY: the stream is live, and the pointer is to a local.
                unsafe { sys::cuStreamEndCapture(stream.cu_stream(), &mut graph) }
                    .result()
                    .unwrap();
            }
            _ => {}
        }
        let total = memory.usage().total;
        eprintln!("{} {}", total.bytes_in_use * 100 / card, total.bytes_reserved * 100 / card);
    }
}

/// The card, for one test at a time.
struct Card {
    mock: std::path::PathBuf,
    _turn: MutexGuard<'static, ()>,
}

impl Card {
    fn open() -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        if let Err(error) = pagewell_cuda::context(0) {
            assert!(env::var_os("PAGEWELL_REQUIRE_GPU").is_none(), "{error}");
            return None;
        }
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mock = env::temp_dir().join(format!("pagewell-card-{}", std::process::id()));
        fs::write(&mock, []).unwrap();
        Some(Self { mock, _turn })
    }

    fn job(&self, config: &str) -> Job {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["job", "--exact", "--ignored", "--nocapture"]);
        command.env("JOB_CONFIG", config).env("MOCK_CARD", &self.mock);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Job { answers: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.mock);
    }
}

struct Job {
    child: Child,
    answers: Lines<BufReader<ChildStderr>>,
}

impl Job {
    /// Runs some commands. Returns whether the job then has its 60% of the card live, and the
    /// percentage of the card that it holds.
    fn run(&mut self, commands: &[&str]) -> (bool, u64) {
        let answer = |command| {
            writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
            self.answers.next().expect("the job has died").unwrap()
        };
        let last = commands.iter().map(answer).reduce(|_, later| later).unwrap();
        let number = |word: &str| word.parse::<u64>().expect(&last);
        let (live, held) = last.split_once(' ').expect(&last);
        (number(live) >= 59, number(held))
    }

    /// On a loaded machine, a neighbour's answer can come too late for the first request.
    fn takes_its_share(&mut self) -> bool {
        (0..3).any(|_| self.run(&["take"]).0)
    }

    fn held_after_a_while(&mut self) -> u64 {
        thread::sleep(Duration::from_millis(300));
        self.run(&["look"]).1
    }

    fn gives_all_back(&mut self) -> bool {
        (0..50).any(|_| self.held_after_a_while() == 0)
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn ends_cleanly(mut self) {
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

const BRIEFLY: &str = "cleanup.idle = '20ms'";

#[test]
fn an_idle_job_gives_its_cache_back_and_ends_cleanly() {
    for preset in ["auto", "exclusive"] {
        let Some(card) = Card::open() else { return };
        let mut job = card.job(&format!("preset = '{preset}'\n{BRIEFLY}"));
        assert!(job.run(&["announce", "take"]).0);
        assert!(job.held_after_a_while() >= 59);
        job.run(&["free"]);
        assert!(job.gives_all_back(), "{preset}");
        job.run(&["take", "free"]);
        job.ends_cleanly();
    }
}

#[test]
fn a_capture_that_looks_idle_survives() {
    let Some(card) = Card::open() else { return };
    let mut job = card.job(BRIEFLY);
    job.run(&["take", "free", "begin unannounced"]);
    assert!(job.held_after_a_while() >= 59);
    job.run(&["end unannounced", "begin", "announce"]);
    assert!(job.held_after_a_while() >= 59);
    job.run(&["end"]);
    assert!(job.gives_all_back());
}

#[test]
fn two_jobs_that_peak_at_most_of_the_card_take_turns() {
    let Some(card) = Card::open() else { return };
    let mut jobs = [card.job(""), card.job("")];
    jobs.iter_mut().for_each(|job| _ = job.run(&["announce"]));
    for turn in 0..4 {
        let began = Instant::now();
        assert!(jobs[turn % 2].takes_its_share());
        println!("turn {turn} had its memory after {:?}", began.elapsed());
        jobs[turn % 2].run(&["free"]);
    }
}

#[test]
fn a_stopped_or_unwilling_neighbour_lets_the_request_fail() {
    let Some(card) = Card::open() else { return };
    let (mut stopped, mut asker) = (card.job(""), card.job("cleanup.idle = 'never'"));
    stopped.run(&["announce", "take", "free"]);
    asker.run(&["announce"]);
    stopped.signal("STOP");
    let began = Instant::now();
    assert!(!asker.run(&["take"]).0);
    println!("beside a stopped neighbour, it failed after {:?}", began.elapsed());
    stopped.signal("CONT");
    assert!(asker.takes_its_share());
    asker.run(&["free"]);
    let began = Instant::now();
    assert!(!stopped.run(&["take"]).0);
    println!("with no neighbour to ask, it failed after {:?}", began.elapsed());
}
