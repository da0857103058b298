//! Why bytes or text could not be read.

use crate::internal::escape;

/// Bytes or text that are not what they should be. Its text says how.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// The input ends early.
    #[error("{what} is cut short: it needs {needed} bytes and has {found}")]
    #[doc(hidden)]
    Truncated {
        /// What was being read.
        what: &'static str,
        /// Its size in bytes.
        needed: usize,
        /// The bytes that were there.
        found: usize,
    },
    /// A field holds a value that the format does not allow.
    #[error("{what} is {value:#x}, which is not valid")]
    #[doc(hidden)]
    Invalid {
        /// The field.
        what: &'static str,
        /// Its value.
        value: u64,
    },
    /// Text does not have the expected form.
    #[error("\"{text}\" is not {expected}")]
    #[doc(hidden)]
    Text {
        /// The text, escaped.
        text: String,
        /// The form that was expected, with an example.
        expected: &'static str,
    },
}

impl ParseError {
    pub(crate) fn text(text: &str, expected: &'static str) -> Self {
        Self::Text { text: escape(text.as_bytes()), expected }
    }
}

impl From<ParseError> for std::io::Error {
    fn from(error: ParseError) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, error)
    }
}
