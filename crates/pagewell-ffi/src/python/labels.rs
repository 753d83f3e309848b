//! The labels of `pagewell.label`. Each belongs to the thread or asyncio task that has entered it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::interpreter::INTERPRETER;
use crate::sync::lock;

struct Label {
    /// The address of a Python object that identifies this `with` block.
    key: usize,
    context: usize,
    text: Arc<str>,
}

/// The labels that are in effect, with the innermost last.
static ENTERED: Mutex<Vec<Label>> = Mutex::new(Vec::new());
/// The length of `ENTERED`, so that a program with no labels takes no lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

fn change(labels: impl FnOnce(&mut Vec<Label>)) {
    let mut entered = lock(&ENTERED);
    labels(&mut entered);
    COUNT.store(entered.len(), Ordering::Relaxed);
}

/// Puts a label into effect. The package keeps the context alive until `leave`, so that no other
/// context gets its address.
pub(crate) fn enter(key: usize, context: usize, text: &str) {
    change(|entered| entered.push(Label { key, context, text: text.into() }));
}

pub(crate) fn leave(key: usize) {
    change(|entered| entered.retain(|label| label.key != key));
}

#[inline]
pub(crate) fn current() -> Option<Arc<str>> {
    if COUNT.load(Ordering::Relaxed) == 0 {
        return None;
    }
    let context = INTERPRETER.get()?.context()?;
    lock(&ENTERED)
        .iter()
        .rev()
        .find(|label| label.context == context)
        .map(|label| label.text.clone())
}
