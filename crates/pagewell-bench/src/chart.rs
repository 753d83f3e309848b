//! The README's chart: efficiency and time, side by side.

use std::fmt::Write;

use crate::report::{OFFSET, Row, headline};

const ROW: f64 = 26.0;
const TOP: f64 = 58.0;
/// Where each panel starts, and how long its longest bar is.
const PANELS: [f64; 2] = [215.0, 545.0];
const BAR: f64 = 255.0;

pub fn draw(rows: &[Row]) -> String {
    let headline = headline(rows).map_or("", |row| &row.name);
    let quick = !rows.iter().any(Row::is_peer);
    let mut shown: Vec<(&Row, f64)> = rows
        .iter()
        .filter(|row| row.name == headline || row.is_peer() || (quick && row.name == OFFSET))
        .filter_map(|row| Some((row, row.efficiency()?)))
        .collect();
    shown.sort_by(|a, b| b.1.total_cmp(&a.1));
    let slowest = shown.iter().map(|(row, _)| row.ns_per_event()).fold(1.0, f64::max);

    let height = TOP + ROW * shown.len() as f64 + 8.0;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 870 {height}" font-family="sans-serif" font-size="13" fill="#222">"##
    );
    svg += r#"<rect width="100%" height="100%" rx="6" fill="white"/>"#;
    for (x, (title, note)) in PANELS.into_iter().zip([
        ("Memory efficiency", "live peak over reserved peak; higher is better"),
        ("Time an event", "nanoseconds, warm; lower is better"),
    ]) {
        let _ = write!(
            svg,
            r##"<text x="{x}" y="24" font-weight="bold">{title}</text><text x="{x}" y="42" font-size="11" fill="#666">{note}</text>"##
        );
    }
    for (at, (row, efficiency)) in shown.into_iter().enumerate() {
        let (y, colour) =
            (TOP + ROW * at as f64, if row.name == headline { "#1f6feb" } else { "#a8b1bb" });
        let _ = write!(
            svg,
            "\n<text x=\"{}\" y=\"{}\" text-anchor=\"end\">{}</text>",
            PANELS[0] - 10.0,
            y + 14.0,
            row.name
        );
        let bars = [
            (efficiency, format!("{efficiency:.3}")),
            (row.ns_per_event() / slowest, format!("{:.0}", row.ns_per_event())),
        ];
        for (x, (share, label)) in PANELS.into_iter().zip(bars) {
            let width = share * BAR;
            let _ = write!(
                svg,
                r#"<rect x="{x}" y="{y}" width="{width:.1}" height="18" fill="{colour}"/><text x="{:.1}" y="{}">{label}</text>"#,
                x + width + 6.0,
                y + 14.0
            );
        }
    }
    svg + "\n</svg>\n"
}
