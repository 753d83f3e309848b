//! What all commands show on a terminal in the same way.

use std::fmt::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Escapes the characters of a user's text that a terminal would act on.
pub fn plain(text: &str) -> String {
    text.chars()
        .flat_map(|c| if "'\"\\".contains(c) { vec![c] } else { c.escape_debug().collect() })
        .collect()
}

/// A bar on standard error, if that is a terminal.
pub fn progress_bar(len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(len as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// Lays out cells in columns: the first `left` flush left, the others flush right.
pub fn columns(rows: &[Vec<String>], left: usize) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0)
    };
    let mut text = String::new();
    for row in rows {
        let cell = |(at, cell): (usize, &String)| {
            if at < left {
                format!("{cell:<0$}", width(at))
            } else {
                format!("{cell:>0$}", width(at))
            }
        };
        let _ = writeln!(
            text,
            "{}",
            row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ").trim_end()
        );
    }
    text
}
