//! Replaces an existing output file only once the new content is complete.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FallocateFlags, fallocate, fgetxattr};
use rustix::io::Errno;
use tempfile::NamedTempFile;

/// A temporary file that will replace `target`. It is deleted on drop.
pub struct Replacement {
    target: File,
    /// The target's path, with symbolic links resolved.
    path: PathBuf,
    temporary: NamedTempFile,
}

impl Replacement {
    /// `target` is the regular file at `path`, open for writing.
    pub fn create(path: &Path, target: File) -> io::Result<Self> {
        // `/dev/fd/N` can name a file that has no path.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let mut builder = tempfile::Builder::new();
        builder.prefix("l2fwd_gpu-").suffix(".partial");
        // A file can be writable although its directory is not.
        let temporary = builder
            .tempfile_in(path.parent().unwrap_or(&path))
            .or_else(|_| builder.tempfile())?;
        Ok(Self {
            target,
            path,
            temporary,
        })
    }

    pub fn clone_file(&self) -> io::Result<File> {
        self.temporary.as_file().try_clone()
    }

    /// Gives the target the new content. After an error, the temporary file is kept.
    pub fn commit(mut self) -> Result<()> {
        let result = self.replace_target();
        self.temporary.disable_cleanup(result.is_err());
        result.with_context(|| {
            let (path, temporary) = (&self.path, self.temporary.path());
            format!("cannot replace {path:?} with the output, which is in {temporary:?}")
        })
    }

    /// Leaves the target unchanged, and returns `cause` with a description of what remains.
    pub fn abandon(mut self, cause: anyhow::Error, keeps_partial_output: bool) -> anyhow::Error {
        self.temporary.disable_cleanup(keeps_partial_output);
        let (path, temporary) = (&self.path, self.temporary.path());
        match keeps_partial_output {
            true => anyhow!("{cause:#}; {path:?} is unchanged, and the output is in {temporary:?}"),
            false => anyhow!("{cause:#}; {path:?} is unchanged"),
        }
    }

    /// Renaming is atomic, so it is used wherever it preserves the target's links, owner and
    /// permissions. It also fails for a bind-mounted file, and across file systems.
    fn replace_target(&mut self) -> io::Result<()> {
        let (metadata, temporary) = (self.target.metadata()?, self.temporary.as_file());
        temporary.sync_data()?;
        let has_acl = |file| fgetxattr(file, "system.posix_acl_access", &mut [0_u8; 0]).is_ok();
        let is_renamed = metadata.nlink() == 1
            && !has_acl(&self.target)
            && !has_acl(temporary)
            && fchown(temporary, Some(metadata.uid()), Some(metadata.gid())).is_ok()
            && temporary.set_permissions(metadata.permissions()).is_ok()
            && std::fs::rename(self.temporary.path(), &self.path).is_ok();
        if is_renamed {
            Ok(())
        } else {
            self.overwrite_target()
        }
    }

    fn overwrite_target(&mut self) -> io::Result<()> {
        let source = self.temporary.as_file_mut();
        let len = source.metadata()?.len();
        // Reserving the blocks detects a full disk before the first byte is overwritten.
        match fallocate(&self.target, FallocateFlags::KEEP_SIZE, 0, len) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
        source.rewind()?;
        io::copy(source, &mut self.target)?;
        self.target.set_len(len)?;
        self.target.sync_data()
    }
}
