//! The labels of one lane, as small numbers, with the live bytes of each.

use alloc::vec::Vec;

use hashbrown::HashMap;

use crate::sync::Arc;

/// A longer label is cut to this many bytes.
const MAX_LABEL: usize = 1024;
const OVERFLOW: &str = "(too many labels)";

#[derive(Debug)]
pub(super) struct Label {
    pub(super) text: Arc<str>,
    pub(super) count: u64,
    pub(super) bytes: u64,
}

/// Interns labels. Number zero means no label, and label `n` is `entries[n - 1]`.
#[derive(Debug, Default)]
pub(super) struct Labels {
    pub(super) entries: Vec<Label>,
    numbers: HashMap<Arc<str>, u16>,
    /// Once the table is full, labels with no live allocation are replaced. The search for one
    /// resumes here.
    cursor: usize,
}

fn clip(text: &str) -> &str {
    let end = (0..=text.len().min(MAX_LABEL)).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}

impl Labels {
    pub(super) fn find(&self, text: Option<&str>) -> Option<u16> {
        text.map_or(Some(0), |text| self.numbers.get(clip(text)).copied())
    }

    pub(super) fn intern(&mut self, text: Option<&str>) -> u16 {
        if let Some(number) = self.find(text) {
            return number;
        }
        let mut text = clip(text.unwrap_or_default());
        let mut at = self.entries.len();
        if at >= usize::from(u16::MAX) - 1 {
            let unused = (0..64)
                .map(|step| (self.cursor + step) % at)
                .find(|&at| self.entries[at].count == 0);
            self.cursor = unused.unwrap_or(self.cursor + 64) + 1;
            match (unused, self.numbers.get(OVERFLOW)) {
                (Some(unused), _) => at = unused,
                (None, Some(&number)) => return number,
                (None, None) => {
                    text = OVERFLOW;
                    at = usize::from(u16::MAX) - 1;
                }
            }
        }
        let label = Label { text: text.into(), count: 0, bytes: 0 };
        self.numbers.insert(label.text.clone(), at as u16 + 1);
        match self.entries.get_mut(at) {
            Some(old) if old.count == 0 => {
                self.numbers.remove(&core::mem::replace(old, label).text);
            }
            Some(_) => {}
            None => self.entries.push(label),
        }
        at as u16 + 1
    }

    #[inline]
    pub(super) fn get_mut(&mut self, number: u16) -> Option<&mut Label> {
        self.entries.get_mut(usize::from(number).checked_sub(1)?)
    }

    pub(super) fn text(&self, number: u16) -> Option<Arc<str>> {
        Some(self.entries.get(usize::from(number).checked_sub(1)?)?.text.clone())
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    fn add(labels: &mut Labels, text: &str) -> u16 {
        let number = labels.intern(Some(text));
        labels.get_mut(number).unwrap().count += 1;
        number
    }

    #[test]
    fn a_long_label_is_cut_between_characters() {
        let lengths = ["a".repeat(2000), "\u{20ac}".repeat(2000)].map(|text| clip(&text).len());
        assert_eq!(lengths, [1024, 1023]);
    }

    #[test]
    fn a_full_table_reuses_what_has_nothing_live_and_otherwise_has_one_label_for_the_rest() {
        let mut labels = Labels::default();
        (1..u16::MAX).for_each(|number| assert_eq!(add(&mut labels, &number.to_string()), number));
        [10, 100].into_iter().for_each(|number| labels.get_mut(number).unwrap().count = 0);
        let numbers = ["a", "b", "c", "d", "1"].map(|text| add(&mut labels, text));
        assert_eq!(numbers, [10, u16::MAX, 100, u16::MAX, 1]);
        assert_eq!((labels.find(Some("10")), labels.find(Some("a"))), (None, Some(10)));
        [150, 151].into_iter().for_each(|number| labels.get_mut(number).unwrap().count = 0);
        labels.cursor = 140;
        assert_eq!(
            ["e", "f"].map(|text| labels.intern(Some(text))),
            [150, 151],
            "each gets a turn"
        );
        assert_eq!(labels.text(u16::MAX).as_deref(), Some(OVERFLOW));
    }
}
