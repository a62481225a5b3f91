//! Checks that several strategies make of their settings.

use crate::{Error, Result};

pub(crate) fn positive(field: &str, value: f64) -> Result<()> {
    require(value > 0.0 && value.is_finite(), field, || format!("{value} is not a positive number"))
}

pub(crate) fn non_negative(field: &str, value: f32) -> Result<()> {
    require((0.0..f32::INFINITY).contains(&value), field, || format!("{value} is not zero or a positive number"))
}

pub(crate) fn below_one(field: &str, value: f32) -> Result<()> {
    require((0.0..1.0).contains(&value), field, || format!("{value} is not at least 0 and below 1"))
}

/// `what` says what `most` is.
pub(crate) fn count(field: &str, value: usize, most: usize, what: &str) -> Result<()> {
    require((1..=most).contains(&value), field, || format!("{value} is not between 1 and {most}, the {what}"))
}

/// The size of a matrix along one axis.
pub(crate) fn size(field: &str, value: usize) -> Result<()> {
    count(field, value, 1 << 20, "largest supported")
}

pub(crate) fn require(holds: bool, field: &str, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::setting(field, problem())) }
}

/// Puts `path` before the field that an error names.
pub fn within<T>(path: &str, result: Result<T>) -> Result<T> {
    result.map_err(|error| match error {
        Error::Setting { field, problem } if field.is_empty() => Error::setting(path, problem),
        Error::Setting { field, problem } => Error::setting(format!("{path}.{field}"), problem),
        other => other,
    })
}
