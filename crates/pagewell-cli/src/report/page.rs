//! Puts the markup, the style, the scripts and the data in one file.

use std::io::{self, Write};

use super::Report;

const MARKUP: &str = include_str!("assets/page.html");
const STYLE: &str = include_str!("assets/style.css");
const SCRIPT: &str = concat!(
    include_str!("assets/common.js"),
    include_str!("assets/plot.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/lifetimes.js"),
    include_str!("assets/map.js"),
    include_str!("assets/main.js"),
);

/// Writes the page. A user's text appears only inside the JSON, where every `<` is escaped so that
/// the text cannot close the script element.
pub fn write(report: &Report, file: &mut dyn Write) -> io::Result<()> {
    let data = serde_json::to_string(report)?.replace('<', "\\u003c");
    write!(
        file,
        "{}<script type=\"application/json\" id=\"data\">{data}</script>\n<script>\n{SCRIPT}</script>\n",
        MARKUP.replace("/* style.css */", STYLE),
    )?;
    file.flush()
}
