//! The core through its public API. It is one program, so that the generic code is compiled once.

#![cfg(all(feature = "toml", not(loom)))]

mod awaiting;
mod blocks;
mod callbacks;
mod check_bugs;
mod check_correct;
mod cleanup;
mod compaction;
mod config;
mod costs;
mod fallback;
mod graph_pools;
mod growable;
mod handles;
mod hits;
mod hooked;
mod idle;
mod in_flight;
mod interrupted;
mod mapping;
mod neighbours;
mod no_waits;
mod peers;
mod policies;
mod polling;
mod recorder;
mod reentry;
mod reports;
mod resets;
mod room;
mod scopes;
mod settling;
#[cfg(all(feature = "share", unix))]
mod sharing;
mod sleep;
mod spill;
mod streams;
mod support;
mod threads;
mod undeclared;
