//! A wrong configuration, and the word that was probably meant.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt;

/// What is wrong with a configuration, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigError {
    /// The key, such as `pool[1].up_to`; pools count from zero. `None` if no one key is at fault.
    pub key: Option<String>,
    /// The line, if the configuration came from TOML.
    pub line: Option<u64>,
    /// What is wrong.
    pub cause: String,
    /// The nearest valid word, if a word was not known.
    pub suggestion: Option<String>,
}

impl ConfigError {
    pub(crate) fn new(key: impl Into<String>, cause: impl fmt::Display) -> Self {
        let key = Some(key.into()).filter(|key| !key.is_empty());
        Self { key, line: None, cause: cause.to_string(), suggestion: None }
    }

    pub(super) fn suggest<'a>(self, word: &str, valid: impl IntoIterator<Item = &'a str>) -> Self {
        let word: Vec<char> = word.chars().take(64).flat_map(char::to_lowercase).collect();
        let nearest = valid.into_iter().min_by_key(|candidate| distance(&word, candidate));
        Self { suggestion: nearest.map(String::from), ..self }
    }
}

/// The edit distance: the number of letters to add, drop or change.
fn distance(word: &[char], other: &str) -> usize {
    let mut row: Vec<usize> = (0..=word.len()).collect();
    for letter in other.chars() {
        let mut diagonal = row[0];
        row[0] += 1;
        for (at, &mine) in word.iter().enumerate() {
            let best =
                (diagonal + usize::from(mine != letter)).min(row[at] + 1).min(row[at + 1] + 1);
            diagonal = core::mem::replace(&mut row[at + 1], best);
        }
    }
    row[word.len()]
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if let Some(key) = &self.key {
            write!(f, "`{}`: ", key.escape_debug())?;
        }
        f.write_str(&self.cause)?;
        self.suggestion.as_ref().map_or(Ok(()), |word| write!(f, "; did you mean `{word}`?"))
    }
}

impl core::error::Error for ConfigError {}
