//! Parses the declarations of a PTX module. Function bodies are validated by the driver.

use std::borrow::Cow;

use super::compatibility::NvidiaTarget;
use super::ptx_tokens::{Tokens, is_identifier_byte};
use super::{Argument, Format, Global, Image, Kernel, quote_text, unsupported};
use crate::Result;

/// The largest alignment that the parameter buffer has on every architecture.
const PORTABLE_ALIGNMENT: u64 = 16;

pub(super) fn read(file: &[u8]) -> Result<Image<'_>> {
    let code = to_ascii(file);
    let mut tokens = Tokens::new(str::from_utf8(&code).unwrap_or_default());
    if !tokens.accept(".version") {
        return Err(unsupported::unsupported_format_error(file));
    }
    if code.contains(&0) {
        return Err(super::malformed_error("PTX", "it has a NUL before its end"));
    }
    let mut image = parse_header(&mut tokens)?;
    while let Some(token) = tokens.next() {
        let is_extern = token == ".extern";
        let token = match token {
            ".extern" | ".visible" | ".weak" | ".common" => tokens.expect()?,
            other => other,
        };
        match token {
            ".entry" => image.kernels.extend(parse_kernel(&mut tokens)?),
            ".func" => image.functions.extend(parse_function(&mut tokens)?),
            ".global" | ".const" => {
                let globals = parse_variables(&mut tokens)?;
                image
                    .globals
                    .extend(globals.into_iter().filter(|_| !is_extern));
            }
            "{" => tokens.skip_group("{", "}")?,
            ".shared" | ".alias" | ".pragma" => while tokens.expect()? != ";" {},
            // A file that ends with a directive is truncated.
            other if other.starts_with('.') => drop(tokens.clone().expect()?),
            _ => {}
        }
    }
    image.code = code;
    Ok(image)
}

/// Converts UTF-8, UTF-16 or Latin-1 text to ASCII and strips trailing NULs. `ptxas` rejects a
/// byte-order mark, and any non-ASCII character even in a comment.
fn to_ascii(file: &[u8]) -> Cow<'_, [u8]> {
    let to_ascii_byte = |unit: u16| u8::try_from(unit).ok().filter(u8::is_ascii).unwrap_or(b'?');
    let utf16 = |units: &[u8], decode: fn([u8; 2]) -> u16| {
        let units = units.as_chunks().0.iter();
        Cow::Owned(units.map(|unit| to_ascii_byte(decode(*unit))).collect())
    };
    let text = match file {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text if text.is_ascii() => Cow::Borrowed(text),
        [0xef, 0xbb, 0xbf, text @ ..] | text => {
            text.iter().map(|b| to_ascii_byte((*b).into())).collect()
        }
    };
    let end = text
        .iter()
        .rposition(|byte| *byte != 0)
        .map_or(0, |is_last| is_last + 1);
    match text {
        Cow::Borrowed(text) => text[..end].into(),
        Cow::Owned(mut text) => {
            text.truncate(end);
            text.into()
        }
    }
}

fn parse_header(tokens: &mut Tokens<'_>) -> Result<Image<'static>> {
    let numbers = tokens.expect()?.split_once('.');
    let version = numbers
        .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()))
        .ok_or_else(|| tokens.malformed_error(".version is not MAJOR.MINOR"))?;
    let mut has_more = tokens.accept(".target");
    while has_more {
        if let Some(target) = NvidiaTarget::parse(tokens.expect()?) {
            return Ok(Image::new(Format::Ptx { version }, target.to_string(), &[]));
        }
        has_more = tokens.accept(",");
    }
    Err(tokens.malformed_error(".target names no architecture"))
}

fn parse_identifier(tokens: &mut Tokens<'_>) -> Result<String> {
    let token = tokens.expect()?;
    if !token.bytes().all(is_identifier_byte) {
        return Err(tokens.malformed_error(format!("{} is not an identifier", quote_text(token))));
    }
    Ok(token.into())
}

/// Skips the rest of a function. Returns true for a definition and false for a declaration.
fn skip_function_body(tokens: &mut Tokens<'_>) -> Result<bool> {
    loop {
        match tokens.expect()? {
            "{" => return tokens.skip_group("{", "}").map(|()| true),
            ";" => return Ok(false),
            ".pragma" => while tokens.expect()? != ";" {},
            _ => {}
        }
    }
}

fn parse_function(tokens: &mut Tokens<'_>) -> Result<Option<String>> {
    // Skips the attribute list and the return parameter list.
    tokens.accept(".attribute");
    while tokens.accept("(") {
        tokens.skip_group("(", ")")?;
    }
    let name = parse_identifier(tokens)?;
    Ok(skip_function_body(tokens)?.then_some(name))
}

fn parse_kernel(tokens: &mut Tokens<'_>) -> Result<Option<Kernel>> {
    let kernel_name = parse_identifier(tokens)?;
    let mut arguments = Vec::new();
    let mut end = Some(0_u64);
    let mut has_more = tokens.accept("(") && !tokens.accept(")");
    while has_more {
        let element = ElementType::read(tokens)?;
        parse_identifier(tokens)?;
        let size = Dimensions::read(tokens)?.count.saturating_mul(element.size);
        let offset = end
            .filter(|_| element.align <= PORTABLE_ALIGNMENT)
            .map(|end| end.next_multiple_of(element.align));
        end = offset.map(|offset| offset.saturating_add(size));
        if end.unwrap_or(size) > u32::MAX.into() {
            return Err(tokens.malformed_error("a kernel's arguments exceed 4 GiB"));
        }
        arguments.push(Argument::new_explicit(
            offset.map(|offset| offset as u32),
            size as u32,
        ));
        has_more = tokens.accept(",");
    }
    Ok(skip_function_body(tokens)?.then_some(Kernel {
        name: kernel_name,
        arguments,
        amd: None,
    }))
}

/// Parses one statement, which may declare several variables.
fn parse_variables(tokens: &mut Tokens<'_>) -> Result<Vec<Global>> {
    let element = ElementType::read(tokens)?;
    let mut globals = Vec::new();
    loop {
        let name = parse_identifier(tokens)?;
        let dimensions = Dimensions::read(tokens)?;
        let (mut depth, mut row_count) = (0_u64, 1_u64);
        let is_last = loop {
            match tokens.expect()? {
                "{" | "(" => depth += 1,
                "}" | ")" => depth = depth.saturating_sub(1),
                "," if depth == 1 => row_count += 1,
                "," if depth == 0 => break false,
                ";" => break true,
                _ => {}
            }
        };
        let row_count = if dimensions.is_unsized { row_count } else { 1 };
        let size = element
            .size
            .saturating_mul(dimensions.count)
            .saturating_mul(row_count);
        if !element.is_opaque {
            globals.push(Global { name, size });
        }
        if is_last {
            return Ok(globals);
        }
    }
}

/// The type and alignment given by the directives before a variable's name.
struct ElementType {
    size: u64,
    align: u64,
    /// Set for texture, sampler and surface references, which are handles and occupy no memory.
    is_opaque: bool,
}

impl ElementType {
    fn read(tokens: &mut Tokens<'_>) -> Result<Self> {
        let (mut scalar, mut vector_length, mut align) = (None, 1, 1);
        let (mut is_opaque, mut is_pointer) = (false, false);
        while tokens.clone().expect()?.starts_with('.') {
            match tokens.expect()? {
                ".attribute" if tokens.accept("(") => tokens.skip_group("(", ")")?,
                ".ptr" => is_pointer = true,
                // After `.ptr`, `.align` applies to the pointee.
                ".align" if is_pointer => drop(parse_integer(tokens)?),
                ".align" => align = parse_integer(tokens)?,
                ".v2" => vector_length = 2,
                ".v4" => vector_length = 4,
                ".v8" => vector_length = 8,
                ".texref" | ".samplerref" | ".surfref" => (scalar, is_opaque) = (Some(8), true),
                other => scalar = get_scalar_size(other).or(scalar),
            }
        }
        let size = vector_length
            * scalar.ok_or_else(|| tokens.malformed_error("a variable has no known type"))?;
        Ok(Self {
            size,
            align: align.max(size),
            is_opaque,
        })
    }
}

fn get_scalar_size(directive: &str) -> Option<u64> {
    Some(match directive {
        ".b8" | ".u8" | ".s8" => 1,
        ".b16" | ".u16" | ".s16" | ".f16" | ".bf16" => 2,
        ".b32" | ".u32" | ".s32" | ".f32" | ".f16x2" | ".bf16x2" => 4,
        ".b64" | ".u64" | ".s64" | ".f64" => 8,
        ".b128" => 16,
        _ => return None,
    })
}

/// The array dimensions after a variable's name.
struct Dimensions {
    count: u64,
    /// Set if the first dimension is omitted and is inferred from the initializer.
    is_unsized: bool,
}

impl Dimensions {
    fn read(tokens: &mut Tokens<'_>) -> Result<Self> {
        let (mut count, mut is_unsized) = (1_u64, false);
        while tokens.accept("[") {
            if tokens.accept("]") {
                is_unsized = true;
            } else {
                count = count.saturating_mul(parse_integer(tokens)?);
                if !tokens.accept("]") {
                    return Err(tokens.malformed_error("an array's length is not one number"));
                }
            }
        }
        Ok(Self { count, is_unsized })
    }
}

fn parse_integer(tokens: &mut Tokens<'_>) -> Result<u64> {
    let token = tokens.expect()?;
    let digits = token.trim_end_matches('U');
    let parsed = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2),
        [b'0', ..] => u64::from_str_radix(digits, 8),
        _ => digits.parse(),
    };
    parsed.map_err(|_| tokens.malformed_error(format!("{} is not a number", quote_text(token))))
}
