//! Files as real writers make them, oddities included, give exactly their rows.

mod columns;
mod forge;
mod manifests;
mod pages;
