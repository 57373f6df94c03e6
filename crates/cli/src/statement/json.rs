//! Converts JSON to PostgreSQL's input syntax where the two differ.

use std::borrow::Cow;
use std::fmt::Write;

use lina::Failure;
use serde_json::value::RawValue;

use super::field::Value;
use super::parameter::ParameterKind;

/// PostgreSQL's `MAXDIM`.
const MAX_ARRAY_DIMENSIONS: usize = 6;
/// The number of digits of the largest `bigint`.
const MAX_INTEGER_DIGITS: i64 = 19;

/// Returns the digits of an integer that has a fraction or an exponent, such as `42.0` or
/// `4.2e1`, and `None` for any other text. A conversion to `f64` would lose digits.
pub fn format_integer(text: &str) -> Option<String> {
    if !text.contains(['.', 'e', 'E']) {
        return None;
    }

    let text = text.trim();
    let (sign, unsigned) = text.strip_prefix('-').map_or(("", text), |rest| ("-", rest));
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let exponent: i32 = exponent.parse().ok()?;
    let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{integer_part}{fraction}");
    if integer_part.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }

    let significant = digits.trim_matches('0');
    if significant.is_empty() {
        return Some("0".into());
    }
    let trailing_zero_count = digits.len() - digits.trim_end_matches('0').len();
    let zero_count = i64::from(exponent) + trailing_zero_count as i64 - fraction.len() as i64;
    if !(0..MAX_INTEGER_DIGITS).contains(&zero_count) {
        return None;
    }
    Some(format!("{sign}{significant}{}", "0".repeat(zero_count as usize)))
}

/// Returns the array literal for `text`, or `None` if `text` is not a JSON array.
pub fn format_array(text: &str, element_kind: ParameterKind) -> Result<Option<String>, Failure> {
    let Ok(elements) = serde_json::from_str::<Vec<&RawValue>>(text) else { return Ok(None) };
    let mut literal = String::with_capacity(text.len());
    write_array(&mut literal, &elements, element_kind, 1)?;
    Ok(Some(literal))
}

fn write_array(
    literal: &mut String,
    elements: &[&RawValue],
    element_kind: ParameterKind,
    dimension: usize,
) -> Result<(), Failure> {
    if dimension > MAX_ARRAY_DIMENSIONS {
        let reason = format_args!("the array has more than {MAX_ARRAY_DIMENSIONS} dimensions");
        return Err(Failure::permanent(reason));
    }
    literal.push('{');
    for (index, json) in elements.iter().map(|element| element.get()).enumerate() {
        if index > 0 {
            literal.push(',');
        }
        if json == "null" {
            literal.push_str("NULL");
        } else if json.starts_with('[') && element_kind != ParameterKind::Json {
            let inner_elements: Vec<&RawValue> =
                serde_json::from_str(json).map_err(Failure::permanent)?;
            write_array(literal, &inner_elements, element_kind, dimension + 1)?;
        } else if let Value::Text(text) | Value::Json(text) =
            element_kind.convert_value(Value::Json(Cow::Borrowed(json)))?
        {
            write_element(literal, &text, element_kind);
        }
    }
    literal.push('}');
    Ok(())
}

fn write_element(literal: &mut String, text: &str, element_kind: ParameterKind) {
    literal.push('"');
    if element_kind == ParameterKind::Bytes {
        literal.push_str(r"\\x");
        for byte in text.bytes() {
            let _ = write!(literal, "{byte:02x}");
        }
    } else {
        literal.push_str(&text.replace('\\', r"\\").replace('"', "\\\""));
    }
    literal.push('"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_integer_is_exact() {
        for (text, expected) in [
            ("42.0", "42"),
            ("-4.20E+1", "-42"),
            ("1e18", "1000000000000000000"),
            ("1200e-2", "12"),
            ("0.05e2", "5"),
            ("-0.0", "0"),
            ("9007199254740993.0", "9007199254740993"),
        ] {
            assert_eq!(format_integer(text).as_deref(), Some(expected));
        }
        for text in
            ["42", "42.5", "1e-1", "1e999999999", "1.0000000000000000001", "true", ".", "é."]
        {
            assert_eq!(format_integer(text), None, "{text}");
        }
    }
}
