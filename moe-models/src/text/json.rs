//! The `tojson` filter. Models were trained on the output of Python's `json.dumps`, so spaces and escapes follow it.

use std::io::{self, Write};

use minijinja::{Error, Value, value::Kwargs};
use serde::Serialize;
use serde_json::{
    Serializer,
    ser::{Formatter, PrettyFormatter},
};

const MAX_INDENT: usize = 64;

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let invalid = |problem: String| super::confined::invalid(format!("tojson: {problem}"));
    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if sort_keys {
        value.sort_all_objects();
    }
    let json = match (indent, separators.as_deref()) {
        (None, None) => python_json(&value),
        (None, Some([comma, colon])) => write(&value, OneLine { comma, colon }),
        (Some(indent @ ..=MAX_INDENT), None) => write(&value, PrettyFormatter::with_indent(&vec![b' '; indent])),
        _ => return Err(invalid("this combination of `indent` and `separators` is not implemented".into())),
    };
    if !ensure_ascii {
        return Ok(json);
    }
    let escape =
        |unit| char::from_u32(u32::from(unit)).filter(char::is_ascii).map_or(format!("\\u{unit:04x}"), String::from);
    Ok(json.encode_utf16().map(escape).collect())
}

/// JSON on one line, spaced as Python spaces it.
pub fn python_json(value: &serde_json::Value) -> String {
    write(value, OneLine { comma: ", ", colon: ": " })
}

fn write(value: &serde_json::Value, formatter: impl Formatter) -> String {
    let mut bytes = Vec::new();
    value
        .serialize(&mut Serializer::with_formatter(&mut bytes, formatter))
        .expect("JSON values can be written to memory");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}

struct OneLine<'a> {
    comma: &'a str,
    colon: &'a str,
}

impl Formatter for OneLine<'_> {
    fn begin_array_value<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { writer.write_all(self.comma.as_bytes()) }
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.colon.as_bytes())
    }
}
