//! Files as real writers make them, oddities included, give exactly their rows.

mod bounds;
mod columns;
pub mod forge;
mod formats;
mod manifests;
mod orc;
mod pages;
mod v3_types;
