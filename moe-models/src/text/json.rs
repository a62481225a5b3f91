//! The `tojson` filter. Models were trained on the output of Python's `json.dumps`, so spaces, escapes and
//! floats follow it.

use minijinja::{Error, State, Value, value::Kwargs};
use serde_json::Value as Json;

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
    let [comma, colon] = match separators.as_deref() {
        _ if indent > Some(MAX_INDENT) => return Err(invalid(format!("`indent` is above {MAX_INDENT}"))),
        None => [if indent.is_some() { "," } else { ", " }, ": "],
        Some([comma, colon]) => [comma.as_str(), colon],
        Some(_) => return Err(invalid("`separators` must be two texts".into())),
    };
    let json = Style { comma, colon, indent }.write(&value, 0);
    if !ensure_ascii {
        return Ok(json);
    }
    let escape =
        |unit| char::from_u32(u32::from(unit)).filter(char::is_ascii).map_or(format!("\\u{unit:04x}"), String::from);
    Ok(json.encode_utf16().map(escape).collect())
}

/// JSON on one line, spaced as Python spaces it.
pub fn python_json(value: &Json) -> String {
    Style { comma: ", ", colon: ": ", indent: None }.write(value, 0)
}

/// The `string` filter, with floats as Python writes them.
pub fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match f64::try_from(value.clone()) {
        Ok(float) if value.is_number() && !value.is_integer() => Ok(python_float(float).into()),
        _ => minijinja::filters::string(state, value),
    }
}

/// Rust switches to an exponent where Python does, but gives it no plus and no second digit.
fn python_float(float: f64) -> String {
    let text = format!("{float:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

struct Style<'a> {
    comma: &'a str,
    colon: &'a str,
    indent: Option<usize>,
}

impl Style<'_> {
    fn write(&self, value: &Json, depth: usize) -> String {
        let inner = |value| self.write(value, depth + 1);
        let entry = |(key, value): (&String, _)| format!("{}{}{}", Json::from(key.as_str()), self.colon, inner(value));
        let (items, [open, close]): (Vec<_>, _) = match value {
            Json::Array(items) if !items.is_empty() => (items.iter().map(inner).collect(), ['[', ']']),
            Json::Object(entries) if !entries.is_empty() => (entries.iter().map(entry).collect(), ['{', '}']),
            _ => return value.as_f64().filter(|_| value.is_f64()).map_or_else(|| value.to_string(), python_float),
        };
        let line =
            |depth: usize| self.indent.map(|indent| format!("\n{}", " ".repeat(indent * depth))).unwrap_or_default();
        let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}
