//! `gpudev inspect`.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use gpudev::image::{self, AmdKernel, Argument, Global, Image, Kernel};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::json::write_json;

pub fn run(output: &mut impl Write, path: &Path, as_json: bool) -> Result<()> {
    let describe_path = || format!("{path:?}");
    let bytes = image::read_file(path).with_context(describe_path)?;
    let images = image::read(&bytes).with_context(describe_path)?;
    let mut output = BufWriter::new(output);
    if as_json {
        write_json(&mut output, &Report { images: &images })?;
    } else {
        let has_several_containers = images.iter().any(|image| image.container > 0);
        images
            .iter()
            .try_for_each(|image| print_image(&mut output, image, has_several_containers))?;
    }
    Ok(output.flush()?)
}

// The JSON is serialized straight from the images, because a tree of `serde_json::Value`s takes
// a hundred times the size of the file.

#[derive(Serialize)]
struct Report<'a> {
    #[serde(serialize_with = "serialize_images")]
    images: &'a [Image<'a>],
}

fn serialize_images<S: Serializer>(images: &[Image<'_>], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Fields<'a> {
        container: usize,
        format: String,
        functions: &'a [String],
        #[serde(serialize_with = "serialize_globals")]
        globals: &'a [Global],
        #[serde(serialize_with = "serialize_kernels")]
        kernels: &'a [Kernel],
        relocatable: bool,
        size: usize,
        target: &'a str,
    }
    serializer.collect_seq(images.iter().map(|image| Fields {
        container: image.container,
        format: image.format.to_string(),
        functions: &image.functions,
        globals: &image.globals,
        kernels: &image.kernels,
        relocatable: image.relocatable,
        size: image.code.len(),
        target: &image.target,
    }))
}

fn serialize_globals<S: Serializer>(globals: &[Global], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(
        globals
            .iter()
            .map(|global| json!({"name": global.name, "size": global.size})),
    )
}

fn serialize_kernels<S: Serializer>(kernels: &[Kernel], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Fields<'a> {
        #[serde(serialize_with = "serialize_arguments")]
        args: &'a [Argument],
        name: &'a str,
        #[serde(flatten)]
        amd: Option<Value>,
    }
    serializer.collect_seq(kernels.iter().map(|kernel| Fields {
        args: &kernel.arguments,
        name: &kernel.name,
        amd: kernel.amd.as_ref().map(amd_kernel_to_json),
    }))
}

fn serialize_arguments<S: Serializer>(
    arguments: &[Argument],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Fields<'a> {
        attributes: &'a BTreeMap<String, String>,
        hidden: bool,
        offset: Option<u32>,
        size: u32,
    }
    serializer.collect_seq(arguments.iter().map(|argument| Fields {
        attributes: &argument.attributes,
        hidden: argument.hidden,
        offset: argument.offset,
        size: argument.size,
    }))
}

fn amd_kernel_to_json(amd: &AmdKernel) -> Value {
    json!({
        "symbol": amd.symbol,
        "kernarg_size": amd.kernarg_size,
        "kernarg_align": amd.kernarg_align,
        "sgpr_count": amd.sgpr_count,
        "vgpr_count": amd.vgpr_count,
        "group_segment_size": amd.group_segment_size,
        "private_segment_size": amd.private_segment_size,
        "wavefront_size": amd.wavefront_size,
        "max_workgroup_size": amd.max_workgroup_size,
        "required_workgroup_size": amd.required_workgroup_size,
        "attributes": amd.attributes,
    })
}

/// Prints `image` as text. Names are untrusted, so control characters in them are escaped.
fn print_image(output: &mut impl Write, image: &Image<'_>, shows_container: bool) -> Result<()> {
    if shows_container {
        write!(output, "container {}: ", image.container)?;
    }
    let unlinked = if image.relocatable {
        ", not linked"
    } else {
        ""
    };
    writeln!(
        output,
        "{}, {} bytes{unlinked}",
        image.to_string().escape_debug(),
        image.code.len()
    )?;
    for kernel in &image.kernels {
        let sizes = kernel.argument_sizes();
        write!(
            output,
            "  kernel {}: arguments of {sizes:?} bytes",
            kernel.name.escape_debug()
        )?;
        if let Some(amd) = &kernel.amd {
            write!(
                output,
                ", {} hidden, {} bytes in all; {} SGPRs, {} VGPRs, wavefront {}",
                kernel.arguments.len() - sizes.len(),
                amd.kernarg_size,
                amd.sgpr_count,
                amd.vgpr_count,
                amd.wavefront_size
            )?;
        }
        writeln!(output)?;
    }
    for function in &image.functions {
        writeln!(output, "  function {}", function.escape_debug())?;
    }
    for global in &image.globals {
        writeln!(
            output,
            "  global {}: {} bytes",
            global.name.escape_debug(),
            global.size
        )?;
    }
    Ok(())
}
