//! Finds the header of a table, and from it the format and the delimiter.

use super::error::shown;
use super::rows::{Column, Rows, Splitter};
use super::{TraceError, TraceErrorKind, limits, minimalloc, native, rmm};

pub(super) enum Layout {
    Native([Column; 8]),
    Rmm([Column; 5]),
    Minimalloc([Column; 5]),
}

/// The first line of RMM's debug log has this text.
const RMM_BANNER: &[u8] = b"RMM LOG BEGIN";

/// Reads lines up to and including the header.
pub(super) fn find(rows: &mut Rows<'_>) -> Result<Layout, TraceError> {
    let (mut titles, mut first, mut near_miss) = (0, None, None);
    let mut is_rmm_debug_log = false;
    while titles <= limits::TITLE_LINES && rows.next_line()? {
        if rows.line.iter().all(|byte| b" \t\r\n,;".contains(byte)) {
            continue;
        }
        titles += 1;
        first.get_or_insert_with(|| (rows.number, shown(rows.line.trim_ascii())));
        is_rmm_debug_log |= rows.line.windows(RMM_BANNER.len()).any(|text| text == RMM_BANNER);
        for delimiter in *b",;\t|" {
            let header = &mut rows.header;
            header.clear();
            let line = rows.line.strip_prefix(b"#").unwrap_or(&rows.line);
            if header.split(line, &mut Splitter::new(delimiter)).is_err() {
                continue;
            }
            header.line = rows.number;
            // The rows get a new splitter, because a quote that the header left open must not carry over to them.
            rows.splitter = Splitter::new(delimiter);
            if let Some(columns) = native::NAMES.find(header, &mut near_miss)? {
                return Ok(Layout::Native(columns));
            }
            if let Some(columns) = rmm::NAMES.find(header, &mut near_miss)? {
                return Ok(Layout::Rmm(columns));
            }
            if let Some(columns) = minimalloc::NAMES.find(header, &mut near_miss)? {
                return Ok(Layout::Minimalloc(columns));
            }
        }
    }
    let unknown = |cause: &str| TraceError::new(TraceErrorKind::UnknownFormat, cause);
    Err(near_miss.unwrap_or_else(|| match first {
        None => unknown("the file is empty"),
        Some(_) if is_rmm_debug_log => unknown(
            "this is RMM's debug log, which has no allocations; record those with its `logging_resource_adaptor`, or in Python with `rmm.enable_logging`",
        ),
        Some((line, text)) => unknown(&format!(
            "this is not a trace: expected the header `op,id,bytes,stream`, a PyTorch memory snapshot or profiler trace, an RMM log or a minimalloc file, but found {text}"
        ))
        .at(line),
    }))
}
