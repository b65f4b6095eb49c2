//! Hive's metastore, over plain Thrift.

mod catalog;
mod connection;

pub(super) use catalog::HiveCatalog;
