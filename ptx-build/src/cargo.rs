//! Runs Cargo to compile a crate and its dependencies for the GPU target.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use crate::compiler::{
    TARGET, create_command, create_scratch_directory, read_ptx, read_stdout, run_command,
};
use crate::{Compiler, Error};

/// A package with a library target.
pub(crate) struct Package {
    pub crate_name: String,
    pub target_directory: PathBuf,
    id: String,
    manifest: PathBuf,
    workspace_root: PathBuf,
}

pub(crate) struct CrateOutput {
    pub ptx: String,
    /// The manifests of the crate and its dependencies.
    pub manifests: Vec<PathBuf>,
}

impl Package {
    pub fn read(crate_directory: &Path) -> Result<Self, Error> {
        let manifest = find_manifest(crate_directory)?;
        let mut command = create_cargo("metadata", &manifest);
        let json = read_stdout(command.args(["--no-deps", "--format-version=1"]))?;
        let metadata: Value = serde_json::from_str(&json)
            .map_err(|error| Error::from_io("parse the metadata of", &manifest)(error.into()))?;

        let is_library = |kind: &Value| {
            matches!(
                get_text(kind),
                "lib" | "rlib" | "staticlib" | "cdylib" | "dylib"
            )
        };
        let package = iterate_array(&metadata["packages"])
            .find(|package| Path::new(get_text(&package["manifest_path"])) == manifest)
            .unwrap_or(&Value::Null);
        let library = iterate_array(&package["targets"])
            .find(|target| iterate_array(&target["kind"]).any(is_library));
        let Some(library) = library else {
            return Err(Error::NotALibrary { manifest });
        };
        Ok(Self {
            crate_name: get_text(&library["name"]).replace('-', "_"),
            target_directory: get_text(&metadata["target_directory"]).into(),
            id: get_text(&package["id"]).into(),
            workspace_root: get_text(&metadata["workspace_root"]).into(),
            manifest,
        })
    }

    /// Fails unless this package and the one in `directory` share a workspace, and so a lock file.
    pub fn check_same_workspace(&self, directory: &Path) -> Result<(), Error> {
        let manifest = find_manifest(directory)?;
        let mut command = create_cargo("locate-project", &manifest);
        let root_manifest = read_stdout(command.args(["--workspace", "--message-format=plain"]))?;
        if Path::new(&root_manifest) != self.workspace_root.join("Cargo.toml") {
            return Err(Error::NotInWorkspace {
                manifest: self.manifest.clone(),
            });
        }
        Ok(())
    }

    /// `target_directory` must not be that of a running Cargo, which holds a lock on it.
    pub fn compile(
        &self,
        compiler: &Compiler,
        target_directory: &Path,
        cargo_flags: &[&str],
    ) -> Result<CrateOutput, Error> {
        let run_cargo = |subcommand, arguments: &[&OsStr]| {
            let mut command = create_cargo(subcommand, &self.manifest);
            command
                .args(["--release", "--target", TARGET, "--quiet", "--color=never"])
                .args(cargo_flags)
                .args(arguments)
                .env("RUSTC_BOOTSTRAP", "1")
                .env("CARGO_TARGET_DIR", target_directory)
                .env("CARGO_BUILD_BUILD_DIR", target_directory)
                .env("CARGO_PROFILE_RELEASE_LTO", "fat")
                .env("CARGO_INCREMENTAL", "0")
                .env(
                    "CARGO_ENCODED_RUSTFLAGS",
                    compiler.get_flags().join(OsStr::new("\x1f")),
                );
            Self::read_messages(&mut command)
        };

        // Cargo does not track the PTX, so a kept file could be that of other dependency versions.
        // A new output path recompiles the top crate, and `clean` removes its earlier artifacts.
        if target_directory.join(TARGET).exists() {
            run_cargo("clean", &["--package", &self.id].map(OsStr::new))?;
        }
        let scratch = create_scratch_directory(&env::temp_dir())?;
        let ptx_path = scratch.path().join("function.ptx");
        let emit_flag = OsString::from_iter(["--emit=asm=".as_ref(), ptx_path.as_os_str()]);
        let flags = [
            "--lib",
            "--crate-type=staticlib",
            "--message-format=json",
            "--",
        ]
        .map(OsStr::new);
        let messages = run_cargo("rustc", &[&flags[..], &[&emit_flag]].concat())?;

        let ptx = read_ptx(&ptx_path)?;
        if !ptx.contains("_function_v") && !ptx.contains(".entry ") {
            return Err(Error::NoFunction {
                crate_name: self.crate_name.clone(),
            });
        }
        let manifests = messages
            .iter()
            .filter_map(|message| message["manifest_path"].as_str());
        Ok(CrateOutput {
            ptx,
            manifests: manifests.map(PathBuf::from).collect(),
        })
    }

    /// Returns the workspace files and the sources that the last `compile` into `target_directory` read.
    pub fn list_inputs(&self, target_directory: &Path) -> Result<Vec<PathBuf>, Error> {
        let dep_info = target_directory.join(format!("{TARGET}/release/lib{}.d", self.crate_name));
        let rule = fs::read_to_string(&dep_info).map_err(Error::from_io("read", &dep_info))?;
        let mut inputs = parse_dep_info(&rule);
        // A generated file is newer than the start of the build script, and would always rerun it.
        inputs.retain(|input| !input.starts_with(target_directory));
        inputs.extend(["Cargo.toml", "Cargo.lock"].map(|name| self.workspace_root.join(name)));
        Ok(inputs)
    }

    /// Runs Cargo, and returns its JSON messages if it succeeds.
    fn read_messages(command: &mut Command) -> Result<Vec<Value>, Error> {
        let output = run_command(command)?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let messages: Vec<Value> = stdout
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect();
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            return Err(Self::explain_failure(
                command.get_program(),
                &messages,
                &stderr,
            ));
        }
        Ok(messages)
    }

    fn explain_failure(program: &OsStr, messages: &[Value], stderr: &str) -> Error {
        let mut log = String::new();
        for message in messages {
            let diagnostic = get_text(&message["message"]["rendered"]);
            if let Some(error) =
                Error::detect_std_use(get_text(&message["target"]["name"]), diagnostic)
            {
                return error;
            }
            log += diagnostic;
        }
        Error::CommandFailed {
            program: program.into(),
            log: log + stderr,
        }
    }
}

fn find_manifest(directory: &Path) -> Result<PathBuf, Error> {
    let manifest = directory.join("Cargo.toml");
    fs::canonicalize(&manifest).map_err(Error::from_io("read", &manifest))
}

fn create_cargo(subcommand: &str, manifest: &Path) -> Command {
    let mut command = create_command("CARGO", "cargo");
    command.arg(subcommand).arg("--manifest-path").arg(manifest);
    // Under `cargo clippy`, this is the linter.
    command.env_remove("RUSTC_WORKSPACE_WRAPPER");
    // These describe the calling package, and the dependencies' build scripts would inherit them.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_FEATURE_") || text.starts_with("CARGO_CFG_") {
            command.env_remove(&name);
        }
    }
    command
}

fn get_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn iterate_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Returns the prerequisites of the Makefile rule in a dep-info file. Cargo escapes only spaces.
fn parse_dep_info(rule: &str) -> Vec<PathBuf> {
    let rule = rule.trim_end().replace("\\ ", "\0");
    rule.split(' ')
        .skip(1)
        .map(|path| path.replace('\0', " ").into())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dep_info_paths_can_contain_spaces() {
        let inputs = parse_dep_info("/my\\ app/libf.a: /my\\ app/lib.rs /other/a.rs\n");
        assert_eq!(inputs, ["/my app/lib.rs", "/other/a.rs"].map(PathBuf::from));
    }
}
