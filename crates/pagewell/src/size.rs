//! Byte counts as people write and read them.

use alloc::format;
use alloc::string::{String, ToString};
use core::fmt;
use core::str::FromStr;

const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// A number of bytes that parses from, and displays as, text such as `1.5 GiB`.
///
/// `GB` is decimal; `GiB` and a bare `G` are binary. Letter case and spaces do not matter.
///
/// ```
/// use pagewell::ByteSize;
///
/// assert_eq!("6 gb".parse(), Ok(ByteSize(6_000_000_000)));
/// assert_eq!("1.5G".parse(), Ok(ByteSize(3 << 29)));
/// assert_eq!(ByteSize(3 << 29).to_string(), "1.50 GiB");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

impl ByteSize {
    /// The shortest text that parses back to exactly this size.
    pub(crate) fn exact(self) -> String {
        let unit = if self.0 == 0 { 0 } else { self.0.trailing_zeros() as usize / 10 };
        format!("{}{}", self.0 >> (10 * unit), UNITS[unit])
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = self.0.max(1).ilog2() as usize / 10;
        let scaled = self.0 as f64 / (1u64 << (10 * unit)) as f64;
        let decimals = if unit == 0 { 0 } else { 2 };
        f.pad(&format!("{scaled:.decimals$} {}", UNITS[unit]))
    }
}

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseSizeError {
    text: String,
    cause: &'static str,
}

impl fmt::Display for ParseSizeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is not a size: {}", self.text, self.cause)
    }
}

impl core::error::Error for ParseSizeError {}

impl FromStr for ByteSize {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, ParseSizeError> {
        parse(text.trim())
            .map(Self)
            .map_err(|cause| ParseSizeError { text: text.to_string(), cause })
    }
}

fn parse(text: &str) -> Result<u64, &'static str> {
    const TOO_BIG: &str = "it does not fit in 64 bits";
    if text.contains(',') {
        return Err("a comma is ambiguous; write 1.5GiB or 1500MiB");
    }
    let end =
        text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_').unwrap_or(text.len());
    let number = text[..end].replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err("it must start with a number that is not negative, as in 512MiB");
    }
    let unit = unit(&text[end..].trim().to_ascii_lowercase())
        .ok_or("the unit must be B, KiB, MiB, GiB, TiB, KB, MB, GB or TB")?;
    if unit == 1 && !fraction.is_empty() {
        return Err("a number of bytes must be whole");
    }
    let fraction = &fraction[..fraction.len().min(18)];
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| TOO_BIG)?;
    let bytes = digits.checked_mul(unit).ok_or(TOO_BIG)? / 10u128.pow(fraction.len() as u32);
    bytes.try_into().map_err(|_| TOO_BIG)
}

fn unit(name: &str) -> Option<u128> {
    if matches!(name, "" | "b" | "byte" | "bytes") {
        return Some(1);
    }
    let power = "kmgtpe".find(name.chars().next()?)? as u32 + 1;
    match &name[1..] {
        "" | "i" | "ib" => Some(1024u128.pow(power)),
        "b" => Some(1000u128.pow(power)),
        _ => None,
    }
}

/// Rounds up to a multiple of a power of two, with no division.
#[inline(always)]
pub(crate) fn align_up(size: u64, alignment: u64) -> u64 {
    (size + (alignment - 1)) & !(alignment - 1)
}
