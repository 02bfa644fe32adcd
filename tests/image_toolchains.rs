//! Compares the image reader with the vendors' toolchains. `.ci/checks/images.sh` runs these tests.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use gpudev::image::{self, Format, Image};
use gpudev::probe::{BackendKind, DeviceInfo};
use tempfile::TempDir;

/// A temporary directory with a copy of the sources in `images/`.
struct BuildDirectory(TempDir);

impl BuildDirectory {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/images");
        for name in ["kernels.cu", "kernels.cl", "rare_syntax.ptx"] {
            fs::copy(sources.join(name), directory.path().join(name)).unwrap();
        }
        Self(directory)
    }

    fn run_command(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        let output = command
            .args(words)
            .current_dir(&self.0)
            .output()
            .expect(line);
        assert!(
            output.status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    fn read(&self, name: &str) -> Vec<Image<'static>> {
        let file = fs::read(self.0.path().join(name)).unwrap();
        image::read(&file)
            .unwrap()
            .into_iter()
            .map(Image::into_owned)
            .collect()
    }

    /// Compiles `kernels.cl` to `out.o`, and links that to `out.co`.
    fn compile_amd(&self, version: u8, target: &str) {
        let clang = if version == 3 { "clang-15" } else { "clang-19" };
        self.run_command(&format!(
            "{clang} -x cl -cl-std=CL2.0 -cl-kernel-arg-info -O2 -target amdgcn-amd-amdhsa \
             -nogpulib -mcode-object-version={version} -mcpu={target} -c kernels.cl -o out.o"
        ));
        self.run_command("ld.lld-19 -shared out.o -o out.co");
    }
}

/// Each field by its path, such as `0.args.2.offset`.
type Fields = BTreeMap<String, String>;

/// Flattens the YAML that `llvm-readelf --notes` prints under `amdhsa.kernels`.
fn parse_readelf_fields(notes: &str) -> Fields {
    let lines = notes
        .lines()
        .skip_while(|line| *line != "amdhsa.kernels:")
        .skip(1);
    let mut fields = Fields::new();
    let (mut kernel, mut argument, mut last) = (-1, -1, String::new());
    for line in lines.take_while(|line| line.starts_with(' ')) {
        let content = line.trim_start_matches([' ', '-']);
        let (in_kernel, starts_item) = (
            line.len() - content.len() == 4,
            line.trim().starts_with('-'),
        );
        let Some((key, value)) = content.split_once(':') else {
            let list = fields.entry(last.clone()).or_default();
            *list = match list.strip_suffix(']') {
                Some(start) => format!("{start}, {content}]"),
                None => format!("[{content}]"),
            };
            continue;
        };
        match (starts_item, in_kernel) {
            (true, true) => (kernel, argument) = (kernel + 1, -1),
            (true, false) => argument += 1,
            _ => {}
        }
        last = if in_kernel {
            format!("{kernel}{key}")
        } else {
            format!("{kernel}.args.{argument}{key}")
        };
        if key != ".args" {
            fields.insert(last.clone(), value.trim().trim_matches('\'').into());
        }
    }
    fields
}

fn collect_image_fields(image: &Image<'_>) -> Fields {
    let mut fields = Fields::new();
    for (index, kernel) in image.kernels.iter().enumerate() {
        let mut insert_field =
            |key: &str, value: String| fields.insert(format!("{index}.{key}"), value);
        let amd = kernel.amd.as_ref().unwrap();
        insert_field("name", kernel.name.clone());
        insert_field("symbol", amd.symbol.clone());
        for (key, number) in [
            ("kernarg_segment_size", amd.kernarg_size),
            ("kernarg_segment_align", amd.kernarg_align),
            ("sgpr_count", amd.sgpr_count),
            ("vgpr_count", amd.vgpr_count),
            ("group_segment_fixed_size", amd.group_segment_size),
            ("private_segment_fixed_size", amd.private_segment_size),
            ("wavefront_size", amd.wavefront_size),
            ("max_flat_workgroup_size", amd.max_workgroup_size),
        ] {
            insert_field(key, number.to_string());
        }
        if let Some(shape) = amd.required_workgroup_size {
            insert_field("reqd_workgroup_size", format!("{shape:?}"));
        }
        for (key, value) in &amd.attributes {
            insert_field(key, value.clone());
        }
        for (index, argument) in kernel.arguments.iter().enumerate() {
            insert_field(
                &format!("args.{index}.offset"),
                argument.offset.unwrap().to_string(),
            );
            insert_field(&format!("args.{index}.size"), argument.size.to_string());
            for (key, value) in &argument.attributes {
                insert_field(&format!("args.{index}.{key}"), value.clone());
            }
        }
    }
    fields
}

/// Collects the kernel and global declarations, which must match between builds of one source.
fn collect_declarations(image: &Image<'_>) -> BTreeMap<String, Vec<usize>> {
    let kernels = image
        .kernels
        .iter()
        .map(|k| (k.name.clone(), k.argument_sizes()));
    let globals = image
        .globals
        .iter()
        .map(|g| (g.name.clone(), vec![g.size as usize]));
    kernels.chain(globals).collect()
}

#[test]
#[ignore = "needs clang-15, clang-19, lld-19 and llvm-19"]
fn code_objects_agree_with_readelf_in_every_field() {
    let build = BuildDirectory::new();
    let old = "gfx803 gfx900:xnack+ gfx906:sramecc-:xnack- gfx90a:sramecc+:xnack+ gfx1010:xnack- gfx1030 gfx1100";
    let new = format!("{old} gfx908 gfx942:sramecc+ gfx1151 gfx1201");
    let generic = format!("{new} gfx9-generic:xnack- gfx10-3-generic gfx11-generic gfx12-generic");
    let mut compared_count = 0;
    for (version, targets) in [(3, old), (4, &new), (5, &new), (6, &generic)] {
        for target in targets.split(' ') {
            build.compile_amd(version, target);
            let image = &build.read("out.co")[0];
            assert_eq!(
                (image.format, &*image.target),
                (Format::AmdCodeObject { version }, target)
            );
            let readelf_fields =
                parse_readelf_fields(&build.run_command("llvm-readelf-19 --notes out.co"));
            assert_eq!(collect_image_fields(image), readelf_fields, "{image}");
            compared_count += readelf_fields.len();

            // Without the metadata's target, the ELF header must give the same one.
            let mut file = image.code.to_vec();
            if let Some(offset) = file.windows(13).position(|key| key == b"amdhsa.target") {
                file[offset] = b'_';
            }
            assert_eq!(image::read(&file).unwrap()[0].target, target);

            let symbols = build.run_command("llvm-nm-19 --print-size --radix=d out.co");
            assert_eq!(image.globals.len(), 3);
            for global in &image.globals {
                let line = symbols
                    .lines()
                    .find(|line| line.ends_with(&format!(" {}", global.name)));
                assert_eq!(
                    line.unwrap().split(' ').nth(1).unwrap().parse(),
                    Ok(global.size)
                );
            }
        }
    }
    println!("{compared_count} fields agree");
}

#[test]
#[ignore = "needs clang-19, clang-tools-19 and lld-19"]
fn bundles_and_object_files_give_the_same_code() {
    let build = BuildDirectory::new();
    build.compile_amd(5, "gfx90a");
    for option in ["", "--bundle-align=4096", "--compress"] {
        build.run_command(&format!(
            "clang-offload-bundler-19 {option} --type=o --input=/dev/null --input=out.co \
             --targets=host-x86_64-unknown-linux-gnu,hipv4-amdgcn-amd-amdhsa--gfx90a --output=out.hipfb"
        ));
        assert_eq!(build.read("out.hipfb"), build.read("out.co"));
    }

    let object = &build.read("out.o")[0];
    assert_eq!(
        collect_declarations(object),
        collect_declarations(&build.read("out.co")[0])
    );
    let mut gpu = DeviceInfo::default();
    (gpu.backend, gpu.target) = (BackendKind::Hsa, "gfx90a".into());
    assert!(
        object
            .check_fit(&gpu)
            .unwrap_err()
            .to_string()
            .contains("ld.lld")
    );
}

#[test]
#[ignore = "needs nvcc on the PATH"]
fn cubins_and_fatbins_agree_with_their_ptx() {
    let build = BuildDirectory::new();
    build.run_command("nvcc -ptx -arch=sm_75 kernels.cu -o out.ptx");
    let expected = collect_declarations(&build.read("out.ptx")[0]);
    assert_eq!(expected.len(), 7);
    for (arch, options) in [
        ("75", "--compress-mode=none"),
        ("80", "--compress-mode=speed -lineinfo"),
        ("89", "-G"),
        ("90", "-rdc=true"),
        ("90a", "--compress-mode=size"),
        ("100", "--compress-mode=balance"),
        ("100f", ""),
        ("103a", ""),
        ("120", "-rdc=true"),
    ] {
        build.run_command(&format!(
            "nvcc -fatbin -Xfatbin=-compress-all {options} kernels.cu -o out.fatbin \
             -gencode arch=compute_{arch},code=[sm_{arch},compute_{arch}]"
        ));
        let images = build.read("out.fatbin");
        assert_eq!(images.len(), 2);
        for image in images {
            assert_eq!(image.target, format!("sm_{arch}"));
            assert_eq!(collect_declarations(&image), expected, "{image} {options}");
        }
    }
}

#[test]
#[ignore = "needs ptxas on the PATH"]
fn ptxas_accepts_normalized_ptx_and_reports_the_same_declarations() {
    let build = BuildDirectory::new();
    let path = build.0.path().join("rare_syntax.ptx");
    let saved = format!("\u{feff}// Größe\n{}\0", fs::read_to_string(&path).unwrap());
    let saved = saved.replace('\n', "\r\n");
    let ptx = &image::read(saved.as_bytes()).unwrap()[0];
    fs::write(path, &ptx.code).unwrap();
    build.run_command("ptxas -c -arch=sm_90a rare_syntax.ptx -o out.cubin");
    let cubin = &build.read("out.cubin")[0];
    assert_eq!(collect_declarations(cubin), collect_declarations(ptx));
    assert_eq!(cubin.kernel("pointers"), ptx.kernel("pointers"));
}
