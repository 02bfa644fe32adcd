//! Presents the modules that were loaded from one file's containers as a single module.

use crate::backend::{Kernel, Module};
use crate::{Error, Result};

/// A symbol resolves to the first module that defines it.
pub(super) struct CompositeModule(pub Vec<Box<dyn Module>>);

impl CompositeModule {
    fn find_symbol<T>(&self, look_up: impl Fn(&dyn Module) -> Result<T>) -> Result<T> {
        let mut result = Err(Error::NotFound("the module contains no code".into()));
        for module in &self.0 {
            result = look_up(&**module);
            if !matches!(result, Err(Error::NotFound(_))) {
                break;
            }
        }
        result
    }
}

impl Module for CompositeModule {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        self.find_symbol(|module| module.kernel(name))
    }

    fn global(&self, name: &str) -> Result<(u64, usize)> {
        self.find_symbol(|module| module.global(name))
    }
}
