//! What the library knows of the Python interpreter that has loaded it.

mod interpreter;
pub(crate) mod labels;
pub(crate) mod lines;

pub(crate) use self::interpreter::{INTERPRETER, Interpreter};
