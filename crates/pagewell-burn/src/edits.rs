//! Reads `cubecl.edits`, and applies an edit. That file explains its format.

use anyhow::{Context, Result, bail};

use crate::source::Found;

#[derive(Clone, Copy, Debug)]
enum Place<'a> {
    First,
    Last,
    Behind,
    Before(&'a str),
    After(&'a str),
    Replace(&'a str),
    Remove(&'a str),
}

#[derive(Debug)]
pub(crate) struct Edit<'a> {
    pub(crate) package: &'a str,
    pub(crate) file: &'a str,
    pub(crate) item: &'a str,
    place: Place<'a>,
    lines: Vec<&'a str>,
}

pub(crate) fn parse(text: &str) -> Result<Vec<Edit<'_>>> {
    let (mut edits, mut package, mut target) = (Vec::<Edit<'_>>::new(), None, None);
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(code) = line.strip_prefix("    ") {
            edits.last_mut().context("code comes before any edit")?.lines.push(code);
            continue;
        }
        let place = match line.split_once(' ').unwrap_or((line, "")) {
            ("crate", name) => {
                package = Some(name);
                continue;
            }
            ("in", file_and_item) => {
                target = file_and_item.split_once(' ');
                continue;
            }
            ("first", "") => Place::First,
            ("last", "") => Place::Last,
            ("behind", "") => Place::Behind,
            ("before", code) => Place::Before(code),
            ("after", code) => Place::After(code),
            ("replace", code) => Place::Replace(code),
            ("remove", code) => Place::Remove(code),
            _ => bail!("{line:?} is not an edit"),
        };
        let (package, (file, item)) =
            package.zip(target).context("an edit comes before its crate or its item")?;
        edits.push(Edit { package, file, item, place, lines: Vec::new() });
    }
    Ok(edits)
}

impl Edit<'_> {
    /// Edits the text of the file. The new code is marked, so that a reader can find it.
    pub(crate) fn apply(&self, text: &mut String) -> Result<()> {
        let item = Found::item(text, self.item)?;
        let at = |position: usize| position..position;
        let bytes = match self.place {
            Place::First => at(item.body()?.start),
            Place::Last => at(item.body()?.end),
            Place::Behind => at(item.end()),
            Place::Before(code) => at(item.code(code)?.start),
            Place::After(code) => at(item.code(code)?.end),
            Place::Replace(code) => item.code(code)?,
            Place::Remove(code) => item.code(&format!("{code},")).or_else(|_| item.code(code))?,
        };
        let code = format!("\n// pagewell: begin\n{}\n// pagewell: end\n", self.lines.join("\n"));
        text.replace_range(bytes, &code);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "use a::{Pool, PoolOptions};
        /// Calls é.take(1).
        struct Pool<T> { size: T }
        impl<T> Other for Pool<T> { fn get(&self) -> u8 { let x = self . take( /* one */ 1 ); x } }
        impl Cache { fn get(&self) { self.take(1); self.take(2); } }";

    fn edited(item: &str, place: &str) -> Result<String> {
        let (edits, mut text) = (format!("crate c\nin f {item}\n{place}\n    NEW"), SOURCE.into());
        parse(&edits)?[0].apply(&mut text)?;
        Ok(text.replace("\n// pagewell: begin\n", "").replace("\n// pagewell: end\n", ""))
    }

    #[test]
    fn an_edit_finds_its_place_by_item_and_by_tokens() {
        for (item, place, old, new) in [
            ("use", "replace Pool", "{Pool,", "{NEW,"),
            ("use", "remove Pool", "{Pool,", "{NEW"),
            ("use", "remove PoolOptions", "PoolOptions}", "NEW}"),
            ("Pool", "first", "{ size", "{NEW size"),
            ("Pool", "behind", "size: T }", "size: T }NEW"),
            ("Pool::get", "last", "; x }", "; x NEW}"),
            ("Pool::get", "before let x", "let x", "NEWlet x"),
            ("Pool::get", "after self.take(1);", "1 );", "1 );NEW"),
            ("Cache::get", "replace self.take(1 ... ;", "self.take(1);", "NEW"),
        ] {
            assert_eq!(edited(item, place).unwrap(), SOURCE.replace(old, new), "{item}: {place}");
        }
    }

    #[test]
    fn an_edit_that_does_not_fit_says_why() {
        for (item, place, why) in [
            ("Pool::put", "first", "no such item"),
            ("Pool::get", "after self.take(2)", "does not contain `self.take(2)`"),
            ("Pool::get", "after self.tak", "does not contain"),
            ("Cache::get", "after self.take", "2 times"),
            ("Cache::get", "replace take(2) ... take", "no `take` follows"),
            ("use", "first", "no body"),
            ("Pool", "around", "not an edit"),
        ] {
            let error = edited(item, place).unwrap_err().to_string();
            assert!(error.contains(why), "{item}: {place}: {error}");
        }
    }
}
