//! Files as real writers make them, oddities included, give exactly their rows.

mod columns;
mod forge;
mod formats;
mod manifests;
mod pages;
mod v3_types;
