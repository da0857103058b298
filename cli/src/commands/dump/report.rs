//! What is said of one packet, as a line of text and as a JSON object.

use std::fmt::{Display, Write};

use serde_json::{Map, Value};

#[derive(Default)]
pub struct Report {
    line: String,
    fields: Map<String, Value>,
}

impl Report {
    /// Adds words to the line.
    pub fn say(&mut self, words: impl Display) -> &mut Self {
        let gap = if self.line.is_empty() { "" } else { " " };
        _ = write!(self.line, "{gap}{words}");
        self
    }

    /// Adds a member to the object.
    pub fn field(&mut self, name: &str, value: impl Into<Value>) -> &mut Self {
        self.fields.insert(name.to_owned(), value.into());
        self
    }

    /// Adds both: `name 0x2a` to the line, and the number to the object.
    pub fn hex(&mut self, name: &str, value: u32) -> &mut Self {
        self.say(format_args!("{name} {value:#x}")).field(name, value)
    }

    /// The same with a string in the object, since readers of JSON round numbers of 64 bits.
    pub fn wide(&mut self, name: &str, value: u64) -> &mut Self {
        self.say(format_args!("{name} {value:#x}")).field(name, format!("{value:#018x}"))
    }

    /// Adds both: `name 42` to the line, and the number to the object.
    pub fn count(&mut self, name: &str, value: impl Into<u64>) -> &mut Self {
        let value = value.into();
        self.say(format_args!("{name} {value}")).field(name, value)
    }

    pub fn addresses(&mut self, source: &str, destination: &str) -> &mut Self {
        self.say(format_args!("{source} > {destination}"));
        self.field("source", source).field("destination", destination)
    }

    /// Says what a packet carries.
    pub fn content(&mut self, protocol: &str, summary: impl Display) -> &mut Self {
        self.say(format_args!("| {protocol} {summary}"));
        self.field("protocol", protocol).field("summary", summary.to_string())
    }

    /// Says why a packet was not, or not wholly, decoded.
    pub fn problem(&mut self, problem: impl Display) -> &mut Self {
        self.say(format_args!("[{problem}]")).field("error", problem.to_string())
    }

    pub fn into_line(self) -> String {
        self.line
    }

    pub fn into_json(self) -> Value {
        self.fields.into()
    }
}
