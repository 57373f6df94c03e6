//! The directory that holds a spool's overflow spools.

use std::path::PathBuf;
use std::sync::Arc;

use lina_core::Result;
use lina_spool::Spool;
use lina_spool::fs::OsFs;

use super::convert_spool_error;
use super::directory::list_directory;

/// This name is part of the stored format.
const DIRECTORY_NAME: &str = "aside";

/// The parent directory of one spool's overflow spools. Its methods block on disk I/O.
#[derive(Clone)]
pub(crate) struct OverflowDirectory {
    path: PathBuf,
}

/// A spool for the keyed messages of one stalled node, under one placement of the keys.
#[derive(Clone)]
pub(crate) struct OverflowSpool {
    /// Increases with each placement under which messages were spilled.
    pub(crate) generation: u64,
    pub(crate) placement_fingerprint: u64,
    /// The hash of the node's name.
    pub(crate) node_hash: u64,
    pub(crate) spool: Spool,
}

impl OverflowDirectory {
    pub(crate) fn new(main_spool: &Spool) -> Self {
        Self { path: main_spool.directory().join(DIRECTORY_NAME) }
    }

    /// Returns the overflow spool with this identity, without creating it.
    pub(crate) fn locate_spool(
        &self,
        generation: u64,
        placement_fingerprint: u64,
        node_hash: u64,
    ) -> OverflowSpool {
        let name = format!("{generation}-{placement_fingerprint:016x}-{node_hash:016x}");
        let spool = Spool::new(Arc::new(OsFs), &self.path.join(name));
        OverflowSpool { generation, placement_fingerprint, node_hash, spool }
    }

    /// Creates a spool in this directory with the generation, placement and node of `template`,
    /// and with `node_name` as its label.
    pub(crate) fn create_matching_spool(
        &self,
        template: &OverflowSpool,
        node_name: &str,
    ) -> Result<Spool> {
        let OverflowSpool { generation, placement_fingerprint, node_hash, .. } = *template;
        let spool = self.locate_spool(generation, placement_fingerprint, node_hash).spool;
        spool.create(node_name).map_err(convert_spool_error)?;
        Ok(spool)
    }

    /// Returns the overflow spools in ascending order of generation.
    pub(crate) fn list_spools(&self) -> Result<Vec<OverflowSpool>> {
        let entries = list_directory(&self.path)?;
        let mut spools: Vec<_> =
            entries.iter().filter_map(|entry| self.parse_spool_name(&entry.name)).collect();
        spools.sort_by_key(|spool| spool.generation);
        Ok(spools)
    }

    fn parse_spool_name(&self, name: &str) -> Option<OverflowSpool> {
        let [generation, fingerprint, node_hash] = name.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(self.locate_spool(
            generation.parse::<u32>().ok()?.into(),
            u64::from_str_radix(fingerprint, 16).ok()?,
            u64::from_str_radix(node_hash, 16).ok()?,
        ))
    }
}
