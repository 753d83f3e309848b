//! Whole numbers as programs and spreadsheets write them.
//!
//! Each error is a phrase that follows the value in a message, such as "is negative".

use pagewell::ByteSize;

const NOT_WHOLE: &str = "is not a whole number";
const TOO_BIG: &str = "does not fit in 64 bits";

/// Reads `4096`, `0x1000`, `4096.0`, `4,096` or `4 096`.
pub(super) fn whole(text: &[u8]) -> Result<u64, &'static str> {
    match text {
        [b'0', b'x' | b'X', ..] => hexadecimal(text),
        [b'0'..=b'9', ..] if text.iter().all(u8::is_ascii_digit) => digits(text.iter().copied()),
        [b'-', b'0'..=b'9', ..] => Err("is negative"),
        _ => formatted(str::from_utf8(text).map_err(|_| NOT_WHOLE)?),
    }
}

/// Reads a whole number that may be negative.
pub(super) fn signed(text: &[u8]) -> Result<i128, &'static str> {
    match text {
        [b'-', rest @ ..] => whole(rest).map(|number| -i128::from(number)),
        _ => whole(text).map(i128::from),
    }
}

/// Reads a whole number, or a size with a unit such as `4 KiB`.
pub(super) fn size(text: &[u8]) -> Result<u64, &'static str> {
    whole(text).or_else(|why| {
        let with_unit =
            str::from_utf8(text).ok().filter(|text| text.ends_with(char::is_alphabetic));
        with_unit.and_then(|text| text.parse().ok()).map(|ByteSize(bytes)| bytes).ok_or(why)
    })
}

/// Reads a pointer as C prints it.
pub(super) fn hexadecimal(text: &[u8]) -> Result<u64, &'static str> {
    let digits = match text {
        _ if text.eq_ignore_ascii_case(b"(nil)") => return Ok(0),
        [b'0', b'x' | b'X', digits @ ..] => digits,
        _ => text,
    };
    let number = str::from_utf8(digits).ok().and_then(|text| u64::from_str_radix(text, 16).ok());
    number.ok_or("is not a hexadecimal number of up to 64 bits")
}

/// Reads an alignment.
pub(super) fn alignment(text: &[u8]) -> Result<u64, &'static str> {
    match size(text)?.max(1) {
        align if align.is_power_of_two() && align <= super::limits::ALIGN => Ok(align),
        _ => Err("is not a power of two of at most 4 GiB"),
    }
}

fn digits(mut text: impl Iterator<Item = u8>) -> Result<u64, &'static str> {
    text.try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()))
        .ok_or(TOO_BIG)
}

fn formatted(text: &str) -> Result<u64, &'static str> {
    let text = text.strip_prefix('+').unwrap_or(text);
    if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
        return scientific(mantissa, exponent.parse().map_err(|_| NOT_WHOLE)?);
    }
    let (integer, mark) = match text.rsplit_once(['.', ',']) {
        Some((integer, "000")) if integer.len() <= 3 && is_digits(integer) && integer != "0" => {
            return Err("is ambiguous: write it with no separator and no decimals");
        }
        Some((integer, zeros)) if zeros.bytes().all(|digit| digit == b'0') => {
            let mark = char::from(text.as_bytes()[integer.len()]);
            if integer.contains(mark) { (text, None) } else { (integer, Some(mark)) }
        }
        _ => (text, None),
    };
    let grouped = match integer.chars().find(|c| !c.is_ascii_digit()) {
        None => !integer.is_empty(),
        Some(separator) => {
            let mut groups = integer.split(separator);
            Some(separator) != mark
                && ",. _'\u{2019}\u{a0}\u{202f}".contains(separator)
                && groups.next().is_some_and(|first| {
                    first.len() <= 3 && is_digits(first) && !first.starts_with('0')
                })
                && groups.all(|group| group.len() == 3 && is_digits(group))
        }
    };
    if grouped { digits(integer.bytes().filter(u8::is_ascii_digit)) } else { Err(NOT_WHOLE) }
}

/// Reads scientific notation. A spreadsheet rounds the numbers that it shows this way, so the
/// number is accepted only if all its digits are present.
fn scientific(mantissa: &str, exponent: usize) -> Result<u64, &'static str> {
    let (integer, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    if !is_digits(integer) || !fraction.bytes().all(|digit| digit.is_ascii_digit()) {
        return Err(NOT_WHOLE);
    }
    match fraction.split_at_checked(exponent) {
        Some((kept, rest)) if rest.bytes().all(|digit| digit == b'0') => {
            digits(integer.bytes().chain(kept.bytes()))
        }
        Some(_) => Err(NOT_WHOLE),
        None => Err("may have been rounded: write it with all its digits"),
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_digit())
}
